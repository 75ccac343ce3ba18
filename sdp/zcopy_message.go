package sdp

import (
	"encoding/binary"

	"github.com/sdpnet/sdpnet/internal/link"
)

const (
	midSendSm          mid = 0x04
	midRdmaWrCompl     mid = 0x05
	midRdmaRdCompl     mid = 0x06
	midModeChange      mid = 0x07
	midSrcAvailCancel  mid = 0x08
	midSinkAvailCancel mid = 0x09
	midSinkCancelAck   mid = 0x0A
	midSinkAvail       mid = 0xFD
	midSrcAvail        mid = 0xFE

	// After the BSDH: length, key and address. SinkAvail adds NonDiscards, which
	// is always 0: ours answers a SrcAvail, so it cannot be stale.
	srcAvailLen  = 16
	sinkAvailLen = 20

	maxSpan = 1 << 30

	modeCombined  = 0x10
	modePipelined = 0x20
)

// directBodyLen returns the length of a zero-copy message after its BSDH and
// before any payload, or false for another kind of message.
func directBodyLen(id mid) (int, bool) {
	switch id {
	case midSendSm, midSrcAvailCancel, midSinkAvailCancel, midSinkCancelAck:
		return 0, true
	case midRdmaWrCompl, midRdmaRdCompl, midModeChange:
		return 4, true
	case midSrcAvail:
		return srcAvailLen, true
	case midSinkAvail:
		return sinkAvailLen, true
	}
	return 0, false
}

func putSpan(b []byte, s link.Span) {
	binary.BigEndian.PutUint32(b, uint32(s.Len))
	binary.BigEndian.PutUint32(b[4:], uint32(s.Key))
	binary.BigEndian.PutUint64(b[8:], s.Addr)
}

func parseSpan(b []byte) (link.Span, error) {
	n := binary.BigEndian.Uint32(b)
	if n > maxSpan {
		return link.Span{}, violation("advertised length", n, maxSpan)
	}
	return link.Span{Len: int(n), Key: link.Key(binary.BigEndian.Uint32(b[4:])), Addr: binary.BigEndian.Uint64(b[8:])}, nil
}

func unexpected(name string) error { return violation("count of unexpected "+name+" messages", 1, 0) }

// receiveDirect sees every message of a connection that has zero copy, and
// reports whether it has dealt with it.
func (c *Conn) receiveDirect(id mid, body []byte) (bool, error) {
	z := c.zc
	key, revoked := z.link.Revoked()
	size, ours := directBodyLen(id)
	switch {
	case !ours && revoked:
		return true, violation("revoked key", key, 0)
	case !ours && z.in.open && (id == midDisConn || id == midData && len(body) > 0):
		return true, violation("ID of a message behind an open SrcAvail", id, midSrcAvailCancel)
	case !ours:
		return false, nil
	case len(body) < size || len(body) > size && id != midSrcAvail:
		return true, violation("length of a zero-copy message", len(body), size)
	}
	if err := c.applyDirect(id, body); err != nil {
		return true, err
	}
	if revoked && !z.acceptRevocation(id, key) {
		return true, violation("revoked key", key, 0)
	}
	if c.in.confirmed = true; len(body) > size {
		c.in.held.push(body[size:])
	} else {
		c.discard()
	}
	if id == midSrcAvail {
		c.wake(&c.reader)
	}
	c.wakeTransfers()
	return true, nil
}

func (c *Conn) applyDirect(id mid, body []byte) error {
	switch id {
	case midSrcAvail, midSinkAvail:
		span, err := parseSpan(body)
		if err != nil {
			return err
		}
		if id == midSinkAvail {
			return c.receiveSinkAvail(span)
		}
		return c.receiveSrcAvail(span, body[srcAvailLen:])
	case midRdmaRdCompl:
		return c.receiveRdmaRdCompl(binary.BigEndian.Uint32(body))
	case midRdmaWrCompl:
		return c.receiveSinkAnswer(binary.BigEndian.Uint32(body))
	case midSinkCancelAck:
		return c.receiveSinkAnswer(0)
	case midSendSm:
		return c.receiveSendSm()
	case midModeChange:
		return c.receiveModeChange(body[0])
	case midSrcAvailCancel:
		c.receiveSrcAvailCancel()
	case midSinkAvailCancel:
		c.receiveSinkAvailCancel()
	}
	return nil
}

// acceptRevocation checks that a message has revoked the key of the transfer
// that it ended, and no other.
func (z *direct) acceptRevocation(id mid, key link.Key) bool {
	var t *transfer
	switch {
	case (id == midRdmaRdCompl || id == midSendSm) && !z.out.open:
		t = &z.out.transfer
	case id == midRdmaWrCompl || id == midSinkCancelAck:
		t = &z.in.transfer
	}
	if t == nil || !t.exposed || t.key != key {
		return false
	}
	t.exposed = false
	return true
}

// due is a set of zero-copy messages that wait for credit or room. They leave
// lowest bit first, so a count always comes before the message that ends it.
type due uint8

const (
	dueRdmaWrCompl due = 1 << iota
	dueSinkCancelAck
	dueSrcAvailCancel
	dueRdmaRdCompl
	dueSinkAvail
	dueSinkAvailCancel
	dueSendSm
)

func (c *Conn) owe(d due) {
	if !c.ending.gone {
		c.zc.due |= d
		c.out.pending |= pendingDirect
	}
}

// sendDirect sends what is due, or returns what that is waiting for.
func (c *Conn) sendDirect() link.Want {
	for z := c.zc; z.due != 0; {
		if c.win.credits() < controlCredits {
			return link.Message
		}
		b := c.link.Reserve(headerLen + sinkAvailLen)
		if b == nil {
			return link.Room
		}
		next := z.due & -z.due
		z.due &^= next
		c.sendDirectMessage(next, b)
	}
	c.out.pending &^= pendingDirect
	if c.ending.closed {
		c.wake(&c.writer) // it may be Close, waiting for this
	}
	return 0
}

func (c *Conn) sendDirectMessage(d due, b []byte) {
	z, body := c.zc, b[headerLen:]
	var (
		id     mid
		key    link.Key
		revoke bool
	)
	switch d {
	case dueRdmaWrCompl:
		id, key, revoke = midRdmaWrCompl, z.out.pushKey, true
		binary.BigEndian.PutUint32(body, uint32(z.out.pushed))
		c.advance(z.out.pushed)
		c.wakeTransfers()
	case dueSinkCancelAck:
		id = midSinkCancelAck
	case dueSrcAvailCancel:
		id = midSrcAvailCancel
	case dueRdmaRdCompl:
		id, key, revoke = midRdmaRdCompl, z.in.rest.Key, z.in.rest.Len == 0
		binary.BigEndian.PutUint32(body, uint32(z.in.pulled))
		z.in.pulled = 0
	case dueSinkAvail:
		id = midSinkAvail
		putSpan(body, z.in.window)
		clear(body[srcAvailLen:])
	case dueSinkAvailCancel:
		id = midSinkAvailCancel
	case dueSendSm:
		id = midSendSm
	}
	size, _ := directBodyLen(id)
	if !revoke || z.agreed&capRevoke == 0 {
		c.commit(b, id, headerLen+size, false)
		return
	}
	c.win.stamp(id, headerLen+size, c.offer()).put(b)
	c.count.MessagesSent++
	z.link.CommitRevoking(headerLen+size, key)
}
