package sdp

import (
	"math/bits"

	"github.com/sdpnet/sdpnet/internal/link"
)

// growth is the state of ChRcvBuf, by which a sender asks for larger receive
// buffers. Sizes on the wire count payload only.
type growth struct {
	allowed bool

	split  int // writes that did not fit a message, less a penalty for refusals
	asking int // the size that we asked for, until it is acknowledged

	wanted   int // the buffer size that the peer asked for, until the link has answered
	promised int // the buffer size to acknowledge once the smaller ones are used up
}

const (
	growAfter  = 4    // split messages before we ask
	growRetry  = 4096 // split messages before we ask again after a refusal
	maxPayload = maxMessage - headerLen
)

// wantLarger notes that n bytes did not fit in one message.
func (c *Conn) wantLarger(n int) {
	g := &c.grow
	if g.asking != 0 || n <= c.out.maxPayload || c.out.maxPayload == maxPayload {
		return
	}
	if g.split++; g.split >= growAfter {
		g.asking = 1 << bits.Len(uint(min(n, maxPayload)-1))
		c.out.pending |= pendingGrow
	}
}

func (c *Conn) receiveGrowth(id mid, size uint32) error {
	g := &c.grow
	payload := int(min(size, maxPayload))
	if id == midChRcvBuf {
		_, ok := c.link.(link.Grower)
		if !ok || !g.allowed || g.busy() {
			return violation("count of unexpected ChRcvBuf messages", 1, 0)
		}
		g.wanted = headerLen + payload
		c.growBuffers()
		return nil
	}
	if g.asking == 0 || c.out.pending&pendingGrow != 0 {
		return violation("count of unexpected ChRcvBufAck messages", 1, 0)
	}
	g.split = 0
	if payload < g.asking {
		g.split = -growRetry
	}
	g.asking = 0
	c.out.maxPayload = max(c.out.maxPayload, payload)
	return nil
}

// busy reports whether a request of the peer's has yet to be acknowledged.
func (g *growth) busy() bool { return g.wanted|g.promised != 0 }

// growBuffers passes the peer's request on to the link, until that has an answer.
func (c *Conn) growBuffers() {
	g := &c.grow
	if size := c.link.(link.Grower).Grow(g.wanted); size != 0 {
		g.wanted, g.promised = 0, max(size, c.link.RecvSize())
	}
}
