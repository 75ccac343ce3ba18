package sdp

import (
	"encoding/binary"
	"syscall"
)

// receiveAll takes in the messages that have arrived, and wakes whom they concern.
func (c *Conn) receiveAll() {
	// Without new credit the peer cannot have sent more than this, and the end
	// of the link comes after it.
	for range c.win.full + spareBuffers + 1 {
		if !c.receiveOne() {
			break
		}
	}
	if c.reader.want != 0 && (c.in.unread() || c.ending.eof && c.anchored == nil || c.in.confirming && c.in.confirmed) {
		c.wake(&c.reader)
	}
	if c.writer.want != 0 && c.out.needCredit && c.win.credits() >= dataCredits {
		c.wake(&c.writer)
	}
}

// receiveOne takes in one message, and reports whether there may be another.
func (c *Conn) receiveOne() bool {
	if c.ending.gone {
		return false
	}
	return c.takeMessage(c.link.Next())
}

// takeMessage takes in what Next returned.
func (c *Conn) takeMessage(m []byte, err error) bool {
	if m == nil {
		if err != nil {
			c.linkEnded(err)
		}
		return false
	}
	if err := c.receive(m); err != nil {
		c.fail(err)
		return false
	}
	return true
}

func (c *Conn) receive(m []byte) error {
	if len(m) < headerLen {
		return violation("message length", len(m), headerLen)
	}
	h := parseHeader(m)
	if int64(h.length) != int64(len(m)) {
		return violation("length field", uint64(h.length), uint64(len(m)))
	}
	if err := c.win.accept(h); err != nil {
		return err
	}
	c.count.MessagesReceived++
	body := m[headerLen:]
	if a := c.anchored; a != nil && !a.peerInRun() && (h.mid == midData && len(body) > 0 || h.mid == midSrcAvail) {
		return violation("payload outside a run", len(body), 0)
	}
	if c.zc != nil {
		if done, err := c.receiveDirect(h.mid, body); done {
			return err
		}
	}
	if h.mid == midData && len(body) > 0 {
		if c.ending.eof {
			return violation("payload after DisConn", len(body), 0)
		}
		if c.resetsOnData() {
			return syscall.ECONNRESET
		}
		c.in.confirmed = true
		c.in.held.push(body)
		return nil
	}
	if err := c.receiveControl(h, body); err != nil {
		return err
	}
	c.in.confirmed = true
	c.discard()
	return nil
}

// discard releases the message just received, or queues it behind unread data.
func (c *Conn) discard() {
	if c.in.held.empty() {
		c.link.Release(1)
	} else if a := c.anchored; a != nil && a.remote != nil {
		a.remote.ReleaseNewest()
	} else {
		c.in.held.last().buffers++
	}
}

func (c *Conn) receiveControl(h header, body []byte) error {
	switch h.mid {
	case midData:
		return nil
	case midDisConn:
		if c.ending.eof {
			return violation("count of DisConn messages", 2, 1)
		}
		if c.ending.eof = true; c.anchored != nil {
			c.barWrites()
		}
		return nil
	case midAbortConn:
		return syscall.ECONNRESET
	case midChRcvBuf, midChRcvBufAck:
		if len(body) != 4 {
			return violation("ChRcvBuf length", len(body), 4)
		}
		return c.receiveGrowth(h.mid, binary.BigEndian.Uint32(body))
	case midNote, midFetch, midReturn:
		if c.anchored != nil {
			return c.receiveAnchored(h.mid, body)
		}
	}
	return violation("message ID", h.mid, midData)
}
