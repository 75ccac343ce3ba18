package sdp

import (
	"encoding/binary"

	"github.com/sdpnet/sdpnet/internal/link"
)

// pending is a set of control messages that are due and not yet sent.
type pending uint16

const (
	pendingUpdate pending = 1 << iota // an empty Data, whether or not it grants
	pendingGrow
	pendingGrowAck
	pendingDisConn
	pendingAbort
	pendingDirect // see direct.due
	pendingNotes
	pendingFetch
	pendingReturn
)

// sendDue sends the control messages that are due. It is the cheap form of
// armAndSend, for a caller that has only consumed, received or sent.
func (c *Conn) sendDue() {
	if c.out.pending != 0 || c.win.mayNeedUpdate() || c.grow.busy() || c.ending.gone {
		c.sendDueSlow()
	}
}

func (c *Conn) sendDueSlow() {
	if c.ending.gone || c.sendControl() != 0 || c.anchored != nil && c.anchored.awaiting {
		c.armAndSend()
	}
}

// sendControl sends the control messages that are due, and returns what those
// that it could not send are waiting for.
func (c *Conn) sendControl() link.Want {
	o := &c.out
	if c.ending.gone || o.filling {
		return 0 // whoever is filling will send them
	}
	if c.grow.wanted != 0 {
		c.growBuffers()
	}
	if c.grow.promised != 0 && c.link.RecvSize() >= c.grow.promised {
		o.pending |= pendingGrowAck
	}
	if o.pending == 0 && !c.needUpdate() {
		return 0
	}
	c.sendOpen(false)

	var want link.Want
	var size [4]byte
	if o.pending&pendingGrow != 0 {
		binary.BigEndian.PutUint32(size[:], uint32(c.grow.asking))
		want |= c.sendPending(pendingGrow, midChRcvBuf, controlCredits, size[:])
	}
	if o.pending&pendingGrowAck != 0 {
		binary.BigEndian.PutUint32(size[:], uint32(c.grow.promised-headerLen))
		want |= c.sendPending(pendingGrowAck, midChRcvBufAck, controlCredits, size[:])
		if o.pending&pendingGrowAck == 0 {
			c.grow.promised = 0
		}
	}
	if o.pending&pendingDirect != 0 {
		want |= c.sendDirect()
	}
	if o.pending&pendingNotes != 0 {
		want |= c.sendQueued()
	}
	if o.pending&pendingFetch != 0 {
		want |= c.sendPending(pendingFetch, midFetch, controlCredits, nil)
	}
	if o.pending&pendingReturn != 0 {
		want |= c.sendReturn()
	}
	if o.pending&pendingDisConn != 0 && !c.zc.sending() {
		if want |= c.sendPending(pendingDisConn, midDisConn, noCredit, nil); c.anchored != nil && o.pending&pendingDisConn == 0 {
			c.seal()
		}
	}
	if o.pending&pendingAbort != 0 {
		return want | c.sendPending(pendingAbort, midAbortConn, noCredit, nil)
	}
	if c.needUpdate() {
		want |= c.sendPending(pendingUpdate, midData, 1, nil)
	} else if o.pending&pendingUpdate != 0 {
		want |= c.sendPending(pendingUpdate, midData, controlCredits, nil)
	}
	return want
}

// noCredit is the need of a message that goes into a spare buffer.
const noCredit = -1

func (c *Conn) needUpdate() bool {
	return c.win.mayNeedUpdate() && c.win.needUpdate(c.offer(), !c.in.held.empty())
}

// sendPending sends one control message and takes it off the pending set, or
// returns what it is waiting for.
func (c *Conn) sendPending(p pending, id mid, need int, body []byte) link.Want {
	if need != noCredit && c.win.credits() < need {
		return link.Message
	}
	b := c.link.Reserve(headerLen + len(body))
	if b == nil {
		return link.Room
	}
	copy(b[headerLen:], body)
	c.commit(b, id, len(b), false)
	c.out.pending &^= p
	return 0
}
