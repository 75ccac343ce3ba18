package sdp

import (
	"math"

	"github.com/valyala/bytebufferpool"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
)

const (
	defaultReadBuffer = 4 << 20
	minReadBuffer     = 64 << 10
	maxReadBuffer     = 64 << 20

	smallChunk = 4 << 10
	largeChunk = 32 << 10
)

// heldMessage is unread payload that is still in a link buffer.
type heldMessage struct {
	data    []byte
	buffers int // its own, and those of the control messages right behind it
}

// heldQueue is a queue of heldMessage.
type heldQueue struct {
	items []heldMessage
	head  int
	small [2]heldMessage
}

func (q *heldQueue) empty() bool         { return q.head == len(q.items) }
func (q *heldQueue) first() *heldMessage { return &q.items[q.head] }
func (q *heldQueue) last() *heldMessage  { return &q.items[len(q.items)-1] }

func (q *heldQueue) push(data []byte) {
	if q.items == nil {
		q.items = q.small[:0]
	} else if len(q.items) == cap(q.items) && q.head >= len(q.items)/2 {
		q.items = q.items[:copy(q.items, q.items[q.head:])]
		q.head = 0
	}
	q.items = append(q.items, heldMessage{data, 1})
}

// pop removes the first message and returns the number of buffers that it frees.
func (q *heldQueue) pop() int {
	n := q.items[q.head].buffers
	if q.head++; q.empty() {
		q.items, q.head = q.items[:0], 0
	}
	return n
}

var spillPool bytebufferpool.Pool

// spillQueue holds unread bytes on the heap, and counts them in status.Buffered.
type spillQueue struct {
	chunks []*bytebufferpool.ByteBuffer
	offset int // read already in chunks[0]
	size   int
}

func (q *spillQueue) append(b []byte) {
	q.size += len(b)
	status.Buffered.Add(int64(len(b)))
	for len(b) > 0 {
		if n := len(q.chunks); n == 0 || q.chunks[n-1].Len() == cap(q.chunks[n-1].B) {
			q.chunks = append(q.chunks, q.newChunk())
		}
		last := q.chunks[len(q.chunks)-1]
		n := min(len(b), cap(last.B)-last.Len())
		last.B = append(last.B, b[:n]...)
		b = b[n:]
	}
}

// newChunk returns a chunk that is small beside the queue. It never grows. So the heap
// holds little more than the bytes that the budget counts, and no garbage.
func (q *spillQueue) newChunk() *bytebufferpool.ByteBuffer {
	chunk := spillPool.Get()
	if size := min(max(min(2*q.size, smallChunk), q.size/8), largeChunk); cap(chunk.B) < size/2 {
		chunk.B = make([]byte, 0, size)
	}
	return chunk
}

func (q *spillQueue) peek() []byte { return q.chunks[0].B[q.offset:] }

func (q *spillQueue) consume(n int) {
	q.size -= n
	status.Buffered.Add(int64(-n))
	if q.offset += n; q.offset == q.chunks[0].Len() {
		spillPool.Put(q.chunks[0])
		q.chunks[0] = nil
		q.chunks, q.offset = q.chunks[1:], 0
		if q.size == 0 {
			q.chunks = nil
		}
	}
}

func (q *spillQueue) clear() {
	for q.size > 0 {
		q.consume(len(q.peek()))
	}
}

// spillRoom is how many more bytes may be spilled as a favour to the peer.
func (c *Conn) spillRoom() int {
	size := c.in.spill.size
	return int(max(min(int64(c.in.limit-size), max(budgetRoom(), c.assuredRoom())), 0))
}

// offer is the number of buffers to advertise. Once more than the assured slack is
// spilled, it covers only as many full messages as could be spilled too.
func (c *Conn) offer() int {
	n := c.link.Posted() - spareBuffers
	if c.in.spill.size > 0 && c.anchored != nil {
		return min(n, closedWindow+c.win.peerKept)
	}
	if c.in.spill.size > 0 && c.assuredRoom() == 0 {
		n = min(n, closedWindow+c.spillRoom()/c.link.RecvSize())
	}
	return n
}

// spillIfBlocked spills held messages if someone is stuck behind them, or starts
// the ticker to see whether the application is only slow.
func (c *Conn) spillIfBlocked() {
	in, left := &c.in, c.win.peerCredits()
	if c.anchored != nil && (in.held.empty() || c.link.Pressure() != link.Urgent) {
		return // a Leg's slack is the anchor's
	}
	if in.held.empty() {
		if left < dataCredits && in.spill.size > 0 {
			c.awaitBudget()
		}
		return
	}
	// Our own sending needs the peer's updates, and those need buffers.
	starved := left < controlCredits && (c.writer.want != 0 || c.out.pending != 0)
	var room int
	switch pressure := c.link.Pressure(); {
	case pressure == link.Urgent:
		room = math.MaxInt // the bytes only change from pinned memory to the heap
	case starved:
		if room = int(min(max(ceilingRoom(), budgetRoom(), 0), maxReadBuffer)); room == 0 {
			c.joinBudgetWaiters(true)
			return
		}
	case left >= dataCredits && pressure == link.Relaxed:
		return
	default:
		if room = c.spillRoom(); room == 0 && (in.spill.size > 0 || in.stalled) {
			c.awaitBudget() // or a Read will reopen the window
			return
		}
	}
	switch {
	case in.draining:
		c.tickSoon()
	case starved || in.stalled:
		c.spillHeld(room)
	default:
		// A program that works between large Reads finds the next one's worth ready.
		if in.shortOfNextRead() {
			c.spillHeld(c.spillRoom())
		}
		if !in.held.empty() {
			c.tickSoon()
		}
	}
}

// shortOfNextRead reports whether the unread bytes fall short of the next Read.
// Spilling costs a copy, so it begins only if they would not fill half of it.
func (in *inbound) shortOfNextRead() bool {
	missing := in.nextRead / 2
	if in.spill.size > 0 {
		missing = in.nextRead - in.spill.size
	}
	for i := in.held.head; missing > 0 && i < len(in.held.items); i++ {
		missing -= len(in.held.items[i].data)
	}
	return missing > 0
}

// spillHeld spills held messages until that has taken room bytes or more.
func (c *Conn) spillHeld(room int) {
	held := &c.in.held
	for room > 0 && !held.empty() {
		data := held.first().data
		c.in.spill.append(data)
		room -= len(data)
		c.link.Release(held.pop())
	}
	if held.empty() && c.in.stalled {
		*held = heldQueue{}
	}
	c.awaitBudget()
}
