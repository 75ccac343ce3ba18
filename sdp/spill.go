package sdp

import (
	"github.com/valyala/bytebufferpool"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/meter"
)

const (
	defaultReadBuffer = 4 << 20
	minReadBuffer     = 64 << 10
	maxReadBuffer     = 64 << 20

	spillChunk = 32 << 10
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

// spillQueue holds unread bytes on the heap, and counts them in meter.Buffered.
type spillQueue struct {
	chunks []*bytebufferpool.ByteBuffer
	offset int // read already in chunks[0]
	size   int
}

func (q *spillQueue) append(b []byte) {
	q.size += len(b)
	meter.Buffered.Add(int64(len(b)))
	for len(b) > 0 {
		if len(q.chunks) == 0 || q.chunks[len(q.chunks)-1].Len() == spillChunk {
			q.chunks = append(q.chunks, spillPool.Get())
		}
		last := q.chunks[len(q.chunks)-1]
		n := min(len(b), spillChunk-last.Len())
		if need := last.Len() + n; need > cap(last.B) {
			last.B = append(make([]byte, 0, min(2*need, spillChunk)), last.B...)
		}
		last.B = append(last.B, b[:n]...)
		b = b[n:]
	}
}

func (q *spillQueue) peek() []byte { return q.chunks[0].B[q.offset:] }

func (q *spillQueue) consume(n int) {
	q.size -= n
	meter.Buffered.Add(int64(-n))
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
	return int(max(min(int64(c.in.limit-c.in.spill.size), budgetRoom()), 0))
}

// offer is the number of buffers to advertise. Once bytes are spilled, it
// covers only as many full messages as could be spilled too.
func (c *Conn) offer() int {
	n := c.link.Posted() - spareBuffers
	if c.in.spill.size > 0 {
		n = min(n, closedWindow+c.spillRoom()/c.link.RecvSize())
	}
	return n
}

// relieve spills held messages if someone is stuck behind them, or starts the
// ticker to see whether the application is only slow.
func (c *Conn) relieve() {
	left := c.win.peerCredits()
	if c.in.held.empty() {
		if left < dataCredits && c.in.spill.size > 0 {
			c.awaitBudget()
		}
		return
	}
	// Our own sending needs the peer's updates, which need buffers and room.
	sending := c.writer.want != 0 || c.out.pending != 0
	starved := left < controlCredits && sending
	pressure := c.link.Pressure()
	switch {
	case starved || pressure == link.Urgent:
	case left >= dataCredits && pressure == link.Relaxed:
		return
	case sending && pressure == link.PeerWaiting:
	case c.spillRoom() == 0 && (c.in.spill.size > 0 || c.in.abandoned):
		c.awaitBudget() // or a Read will reopen the window
		return
	}
	if c.in.draining || !starved && !c.in.abandoned {
		c.tickSoon()
		return
	}
	c.spillHeld()
}

func (c *Conn) spillHeld() {
	for !c.in.held.empty() {
		c.in.spill.append(c.in.held.first().data)
		c.link.Release(c.in.held.pop())
	}
	c.in.held = heldQueue{}
	c.awaitBudget()
}
