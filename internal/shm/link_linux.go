package shm

import (
	"fmt"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/poller"
)

// Link is one connection's slot in a trunk. It is a link.Link and a link.Sleeper.
type Link struct {
	trunk *trunk
	slot  *slot
	stamp uint64 // generation<<32

	ours, theirs *status
	released     *atomic.Uint32 // ours
	peerReleased *atomic.Uint32

	// Sending. Message 0 each way is the handshake's.
	out      *[cellCount]cell
	outBulk  *[bulkSize]byte
	sent     uint32
	head     uint32 // the bulk position after the last message
	tail     uint32 // the bulk position of the oldest that may be in use
	tailSeen uint32 // peerReleased when tail was worked out
	reserved uint32 // the bulk position of the reservation
	inBulk   bool   // the reservation is in the bulk ring

	// Receiving.
	in       *[cellCount]cell
	inBytes  *[bulkSize]byte
	received uint32
	freed    uint32

	// What a goroutine that waits without the engine's lock is looking for.
	spinFor, sleepFor watch
	spinner           poller.Spinner

	// Small messages earn longer spins. Large ones gain little by a core of their
	// own, and lose much if it shares no cache with the peer's.
	movedAtSpin uint32 // sent+received at the last PrepareSpin
	earning     uint32 // what the current spin earns if it hits
	bulky       bool   // a large message has moved since then

	spoke   bool                 // the last message was ours, so an answer may be due
	flowing bool                 // the current spin follows one of the peer's messages
	awaited atomic.Pointer[cell] // what the last Arm is waiting for, until it is notified

	usage   usage
	handler atomic.Value // link.Handler
	opening atomic.Pointer[chan struct{}]
	port    uint16
}

// watch is a private copy of the cursors that a waiter needs.
type watch struct {
	want     link.Want
	received uint32
	tailSeen uint32
}

func newLink(t *trunk, s *slot, generation uint32) *Link {
	us, them, i := t.side, t.side.other(), s.index%slotsPerSegment
	ctl := s.control()
	return &Link{
		trunk: t, slot: s, stamp: uint64(generation) << 32,
		ours: &ctl.status[us], theirs: &ctl.status[them],
		released: &ctl.progress[us].released, peerReleased: &ctl.progress[them].released,
		out: &s.seg.cells[i][us], outBulk: &s.seg.bulk[i][us],
		in: &s.seg.cells[i][them], inBytes: &s.seg.bulk[i][them],
		sent: 1, received: 1, freed: 1,
	}
}

// Start implements link.Link.
func (l *Link) Start(h link.Handler) {
	l.handler.Store(h)
	if l.ours.nudged.Load() != 0 {
		go h.Notify() // it came when there was nobody to tell
	}
}

// notify passes an event on to the engine, or to a dial that is waiting.
func (l *Link) notify() {
	// The arm stays up while it is used, which spares both ends a cache miss for
	// each message. Whoever is still waiting arms again after this.
	if l.awaited.Swap(nil) == nil {
		l.disarm()
		// If l has closed since the caller found it, that arm was its successor's.
		if next := l.slot.link.Load(); next != l && next != nil {
			next.notify()
		}
	}
	if h, ok := l.handler.Load().(link.Handler); ok {
		h.Notify()
	} else if ch := l.opening.Load(); ch != nil {
		select {
		case *ch <- struct{}{}:
		default:
		}
	}
}

func (l *Link) disarm() {
	if l.ours.armed.Load()&armMessage != 0 {
		l.ours.armed.And(^uint32(armMessage))
	}
}

func (l *Link) ended() bool { return l.theirs.ended.Load() != 0 || l.trunk.dead.Load() }

// Reserve implements link.Link.
func (l *Link) Reserve(n int) []byte {
	if l.ended() {
		return nil
	}
	if l.inBulk = n > inlineSize; !l.inBulk {
		return l.out[l.sent%cellCount].inline[:n]
	}
	return l.reserveBulk(min(n, maxMessage))
}

// bulkSpan is the room that a message of n bytes takes in the bulk ring.
func bulkSpan(n int) uint32 { return uint32(bulkSkew+n+lineSize-1) &^ (lineSize - 1) }

func (l *Link) reserveBulk(n int) []byte {
	const page = 4 << 10
	span, at := bulkSpan(n), l.head
	lap := (at + bulkSize - 1) &^ (bulkSize - 1) // where the ring next starts
	if at%bulkSize+span > bulkSize {
		at = lap
	}
	// Asking what the peer has released costs a cache miss, so ask only for room,
	// or before touching another page.
	if at+span-l.tail > bulkSize || at/page != (at+span)/page {
		if l.tailSeen = l.peerReleased.Load(); l.tailSeen == l.sent {
			// An empty ring starts over, which keeps light traffic on one warm page.
			at, l.head, l.tail = lap, lap, lap
		} else if p, _ := l.out[l.tailSeen%cellCount].loadWhere(); p-l.tail <= l.head-l.tail {
			l.tail = p
		}
		if at+span-l.tail > bulkSize {
			return nil
		}
	}
	l.reserved = at
	start := int(at%bulkSize) + bulkSkew
	if start+n > l.usage.bulk {
		l.usage.bulk = start + n
		l.touched()
	}
	return l.outBulk[start : start+n : start+n]
}

// Commit implements link.Link. Holding a message back would save nothing here.
func (l *Link) Commit(n int, _ bool) {
	at := l.head
	if l.inBulk {
		at = l.reserved
		l.head = at + bulkSpan(n)
		l.bulky = l.bulky || n > maxMessage/2
	}
	c := &l.out[l.sent%cellCount]
	if l.inBulk && n <= inlineSize {
		copy(c.inline[:n], l.outBulk[at%bulkSize+bulkSkew:])
	}
	c.where = uint64(at)<<32 | uint64(n)
	c.stamp.Store(l.stamp | uint64(l.sent))
	l.sent++
	l.spoke = true
	if l.theirs.armed.Load()&(armMessage|armDirect) != 0 {
		l.wakePeer(armMessage | armDirect)
	}
	if l.awaited.Load() != nil {
		l.trunk.entry.Expect()
	}
	cpu.PrefetchWrite(l.out[(l.sent+prefetchAhead)%cellCount].first())
	if l.sent%cellsPerPage == 0 && l.usage.cellPages < cellCount/cellsPerPage-1 {
		l.usage.cellPages++
		l.touched()
	}
}

const (
	prefetchAhead = 4
	cellsPerPage  = 4 << 10 / cellSize
)

// wakePeer wakes whoever has armed any of the bits.
func (l *Link) wakePeer(bits uint32) {
	armed := l.theirs.armed.Load() & bits
	if once := armed &^ armMessage; once != 0 {
		armed = l.theirs.armed.And(^once) & armed
	}
	if armed&armDirect != 0 {
		ring(l.trunk.bell.fd)
	}
	if armed&^armDirect != 0 {
		l.trunk.signal(l.slot)
	}
}

// Flush implements link.Link.
func (l *Link) Flush() {}

func (l *Link) arrived(number uint32) bool {
	return l.in[number%cellCount].stamp.Load() == l.stamp|uint64(number)
}

// Next implements link.Link.
func (l *Link) Next() ([]byte, error) {
	if !l.arrived(l.received) {
		// The peer's last message comes before its end, so look again after it.
		if !l.ended() {
			return nil, nil
		}
		if !l.arrived(l.received) {
			return nil, l.endError()
		}
	}
	c := &l.in[l.received%cellCount]
	at, n := c.loadWhere()
	l.received++
	l.spoke = false
	if n <= inlineSize {
		return c.inline[:n:n], nil
	}
	start := at%bulkSize + bulkSkew
	if n > maxMessage || start+n > bulkSize {
		return nil, fmt.Errorf("peer sent a message of %d bytes at offset %d, against limits of %d and %d: %w",
			n, start, maxMessage, bulkSize, syscall.EPROTO)
	}
	l.bulky = l.bulky || n > maxMessage/2
	return l.inBytes[start : start+n : start+n], nil
}

func (l *Link) endError() error {
	switch l.theirs.ended.Load() {
	case endedGracefully:
		return io.EOF
	case 0:
		return l.trunk.cause
	}
	return syscall.ECONNRESET
}

// ReadMark implements link.Witness.
func (l *Link) ReadMark() *uint64 { return &l.slot.control().progress[l.trunk.side].read }

// PeerMark implements link.Witness.
func (l *Link) PeerMark() (read uint64, died bool) {
	return l.slot.control().progress[l.trunk.side.other()].read, l.theirs.ended.Load() == 0
}

// Release implements link.Link.
func (l *Link) Release(n int) {
	l.freed += uint32(n)
	if l.ours.nudged.Load() != 0 {
		l.ours.nudged.Store(0)
	}
	l.released.Store(l.freed)
	if l.theirs.armed.Load()&armRoom != 0 {
		l.wakePeer(armRoom)
	}
}

// Posted implements link.Link.
func (l *Link) Posted() int { return cellCount - int(l.received-l.freed) }

// RecvSize implements link.Link.
func (l *Link) RecvSize() int { return maxMessage }

// Pressure implements link.Link.
func (l *Link) Pressure() link.Pressure {
	if l.ours.nudged.Load() != 0 {
		return link.PeerWaiting
	}
	return link.Relaxed
}

// Nudge implements link.Link.
func (l *Link) Nudge() {
	l.theirs.nudged.Store(1)
	l.trunk.signal(l.slot)
}

// Close implements link.Link. It never waits: what was committed is in memory
// that the peer has mapped.
func (l *Link) Close(how link.End) {
	ended := uint32(endedByReset)
	if how == link.Graceful {
		ended = endedGracefully
	}
	t := l.trunk
	l.spinner.End()
	// From the store on, the dialer may open the slot again. What we do to the
	// new connection after that can only wake it for nothing.
	l.slot.link.Store(nil)
	l.ours.ended.Store(ended)
	if l.theirs.armed.Load() != 0 {
		l.wakePeer(armMessage | armRoom | armDirect)
	}
	t.role.linkClosed(l)
	t.dropLink()
}
