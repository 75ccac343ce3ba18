package rdma

import "github.com/sdpnet/sdpnet/internal/link"

// maxSlowness keeps an emulated machine's waits within a second or so.
const maxSlowness = 20

// Seal implements link.Remote.
func (l *Link) Seal() link.Ticket {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.signalAll()
	l.flush()
	return link.Ticket(l.tx.queued)
}

// Reached implements link.Remote. That holds on InfiniBand and RoCE, where a send
// completes once the peer's adapter has acknowledged it, but not on iWARP.
func (l *Link) Reached(t link.Ticket) bool {
	done := l.tx.done.Load()
	if int32(done-uint32(t)) >= 0 {
		return true
	}
	l.tx.refusedAt.Store(done)
	return false
}

// Poll implements link.Remote.
func (l *Link) Poll() {
	l.life.Lock()
	defer l.life.Unlock()
	if !l.freed {
		l.cq.drain()
	}
}

// Fail implements link.Remote.
func (l *Link) Fail(err error) { l.fail(err) }

// Slowness implements link.Remote.
func (l *Link) Slowness() int { return int(min(l.cq.slowness, maxSlowness)) }
