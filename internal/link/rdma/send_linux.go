package rdma

import (
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	sendDepth = 64 // a power of two

	// messageSlots of the send queue may hold messages. The rest are for PostOps,
	// and the last for a probe.
	messageSlots = 46

	// MaxOps is the most requests for which PostOps can count on room.
	MaxOps = sendDepth - messageSlots - 2

	signalEvery = 16

	maxPacket = 4096 // the largest MTU of any path

	// A chain goes out when it is this long, or holds this many bytes, so that
	// the device works while the rest is copied.
	chainLength = 8
	chainBytes  = 64 << 10
)

// sender is the sending direction. Link.mu guards all but the atomics.
type sender struct {
	// Sequence numbers of requests, which wrap.
	queued    uint32        // the last that was posted or chained
	signalled uint32        // the last of those that will complete visibly
	done      atomic.Uint32 // the last that is known to be complete
	refusedAt atomic.Uint32 // done, when there last was no room

	// widest is the largest packet so far of those that not every path can carry.
	// widestAt is zero until there is one, and then its lower half is the number of
	// the first request that needed it.
	widest   uint32
	widestAt atomic.Uint64

	chain      []verbs.SendWR // not posted yet
	chainBytes int

	// An inline message is copied by Post, so it needs no registered buffer.
	inline  int
	scratch []byte // chainLength slots, used in turn
	slot    int

	reserved []byte
	backing  bufpool.Buffer // of reserved, unless that is scratch

	sendBuffers

	keepAlive      time.Duration
	keepAliveTimer *time.Timer
	stopped        bool // the queue pair is going
}

// Reserve implements link.Link.
func (l *Link) Reserve(n int) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	t.unreserve()
	done := t.done.Load()
	switch {
	case l.cause.Load() != nil || t.queued-done >= messageSlots:
	case n <= t.inline:
		t.reserved = t.scratch[t.slot*t.inline:][:n:n]
	default:
		t.backing = l.takeBuffer(n, done)
		t.reserved = t.backing.Bytes()
		t.reserved = t.reserved[:min(n, len(t.reserved))]
	}
	if t.reserved == nil {
		l.refuse(done)
	}
	return t.reserved
}

// refuse makes sure that a completion later than done will come, or the end.
func (l *Link) refuse(done uint32) {
	l.tx.refusedAt.Store(done)
	if int32(l.tx.signalled-done) <= 0 {
		l.signalAll()
	}
	l.flush()
}

// Commit implements link.Link.
func (l *Link) Commit(n int, more bool) { l.commit(n, more, verbs.OpSend, 0) }

// CommitRevoking implements link.Direct.
func (l *Link) CommitRevoking(n int, key link.Key) {
	l.commit(n, false, verbs.OpSendInvalidate, verbs.RKey(key))
}

func (l *Link) commit(n int, more bool, op verbs.Op, key verbs.RKey) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	wr := verbs.SendWR{ID: kindSend, Op: op, RKey: key, Addr: verbs.Address(t.reserved), Len: uint32(n)}
	if t.backing == (bufpool.Buffer{}) {
		t.slot = (t.slot + 1) % chainLength
	} else {
		wr.LKey = t.backing.LKey()
		l.sending(t.backing, t.queued+1)
	}
	if n <= t.inline {
		wr.Flags = verbs.Inline
		l.count.InlineMessages++
	}
	if t.queued+1-t.signalled >= signalEvery || t.short && t.backing != (bufpool.Buffer{}) {
		wr.Flags |= verbs.Signaled
	}
	t.reserved, t.backing = nil, bufpool.Buffer{}
	t.enqueue(wr)
	l.count.Messages++
	if t.chainBytes += n; !more || len(t.chain) >= chainLength || t.chainBytes >= chainBytes {
		l.flush()
	}
}

// enqueue numbers wr and adds it to the chain.
func (t *sender) enqueue(wr verbs.SendWR) {
	t.queued++
	wr.ID |= uint64(t.queued)
	if packet := min(wr.Len, maxPacket); packet > max(t.widest, rdmacm.SafeMTU) && wr.Op != verbs.OpBindWindow {
		t.widest = packet
		wr.Flags |= verbs.Signaled // so that we learn whether it has passed
		t.widestAt.Store(1<<32 | uint64(t.queued))
	}
	if wr.Flags&verbs.Signaled != 0 {
		t.signalled = t.queued
	}
	t.chain = append(t.chain, wr)
}

// Flush implements link.Link.
func (l *Link) Flush() {
	l.mu.Lock()
	l.flush()
	l.mu.Unlock()
}

// flush posts the chain, behind the receives that are waiting for one.
func (l *Link) flush() {
	t := &l.tx
	if len(t.chain) == 0 {
		return
	}
	if !t.stopped && l.cause.Load() == nil {
		l.count.Posts++
		l.count.Doorbells++
		if len(l.rx.repost) > 0 {
			l.count.RecvChains++
		}
		if err := calls.post(l.qp, l.rx.repost, t.chain); err != nil {
			// Some devices refuse to post once an error is on its way to us.
			go l.failAfterDrain(postError(err))
			t.stopped = true
		}
	}
	l.rx.repost, t.chain, t.chainBytes = l.rx.repost[:0], t.chain[:0], 0
}

// signalAll arranges, with the next flush, a completion for all that is queued.
func (l *Link) signalAll() {
	switch t := &l.tx; {
	case t.signalled == t.queued:
	case len(t.chain) > 0:
		t.chain[len(t.chain)-1].Flags |= verbs.Signaled
		t.signalled = t.queued
	default:
		t.probe()
	}
}

// probe queues a zero-length RDMA write, which the peer's device acknowledges.
func (t *sender) probe() {
	t.enqueue(verbs.SendWR{ID: kindSend, Op: verbs.OpWrite, Flags: verbs.Signaled})
}

// PostOps posts requests that are not messages (RDMA reads and writes, binds
// and invalidations) behind the messages committed so far. It sets their IDs.
// When all are complete, Completed(seq) turns true and the handler is notified.
// If one fails, the link ends.
//
// If the queue has no room it posts nothing and returns false; then wait for
// link.Room. It runs under the engine's lock and leaves a reservation alone.
func (l *Link) PostOps(ops ...verbs.SendWR) (seq uint32, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	// One slot is the probe's, and one a reserved message's.
	if done := t.done.Load(); int(t.queued-done)+len(ops) > sendDepth-2 || l.cause.Load() != nil {
		l.refuse(done)
		return 0, false
	}
	for i, op := range ops {
		op.ID = kindOp
		if i == len(ops)-1 {
			op.Flags |= verbs.Signaled
		}
		t.enqueue(op)
	}
	l.flush()
	return t.queued, true
}

// Completed reports whether the request numbered seq, and so every earlier one,
// has succeeded. It needs no lock.
func (l *Link) Completed(seq uint32) bool { return int32(l.tx.done.Load()-seq) >= 0 }

// noteSilence is for a link whose request got no answer. If its widest packet
// has never passed, the size may be the reason.
func (l *Link) noteSilence() {
	if first := l.tx.widestAt.Load(); first != 0 && l.tx.done.Load()-uint32(first) >= ^uint32(sendDepth) {
		l.ep.SuspectMTU()
	}
}
