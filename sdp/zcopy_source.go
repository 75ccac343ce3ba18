package sdp

import "github.com/sdpnet/sdpnet/internal/link"

// source is the sending side of zero copy. At most one offer (a SrcAvail) is
// open, and no payload follows it until the peer has taken all of it or has
// answered SendSm.
type source struct {
	transfer
	busy      bool // writeDirect is running, and its own writes are to be copied
	pipelined bool // ModeChange has been sent

	open      bool
	total     int  // the offer's bytes after the inline ones
	moved     int  // those that the peer has reported, or has been told of
	cancelled bool // SrcAvailCancel is due or sent

	// The peer's SinkAvail.
	target   link.Span
	pushing  bool
	recalled bool     // by SinkAvailCancel
	pushed   int      // for the RdmaWrCompl that is due
	pushKey  link.Key // which that revokes
}

// writeDirect is write for a buffer that may be worth not copying.
func (c *Conn) writeDirect(p []byte, remaining int) (n int, err error) {
	z := c.zc
	z.out.busy = true
	for n < len(p) && err == nil {
		piece, k := p[n:][:min(len(p)-n, z.most)], 0
		if z.worthOffering(piece, len(p)) {
			k, err = c.sendUncopied(piece)
			c.count.BytesSent += uint64(k)
			if n += k; k > 0 && c.anchored != nil {
				c.noteSent()
			}
		}
		// If the call has been interrupted, this is what says so.
		if err == nil && k < len(piece) {
			k, err = c.write(piece[k:], remaining-n)
			n += k
		}
	}
	z.out.busy = false
	return n, err
}

// sendUncopied offers p to the peer, and returns how much of it has been sent.
func (c *Conn) sendUncopied(p []byte) (int, error) {
	z, o, w := c.zc, &c.zc.out, &c.writer
	head, use := alignment-misalignment(p), link.LetRead // SDP wants a byte inline
	if z.push {
		head, use = head%alignment, link.Push
	}
	// Nothing is pinned for a peer whose window is closed.
	if _, err := c.claim(0); err != nil {
		return 0, err
	}
	c.link.Flush()

	defer c.endTransfer(w)
	span, ok := link.Span{Len: len(p) - head}, c.beginTransfer(w, p[head:], use)
	if ok && !z.push {
		span, ok = c.expose(w)
	}
	if !ok {
		z.judge(0, len(p))
		return 0, nil
	}
	if n, err := c.advertise(p[:head], span); err != nil {
		return n, err
	}
	c.awaitOffer()
	z.judge(o.moved, o.total)
	c.count.BytesNotCopied += uint64(o.moved)
	if c.ending.gone && c.anchored != nil {
		return len(p), nil // the peer may have any of it, so the anchor must carry all of it
	}
	if o.moved == 0 && c.ending.grace {
		return 0, nil // the peer had closed already, and has seen none of it
	}
	return head + o.moved, nil
}

// claim waits as for payload, and returns an empty message with room for n bytes,
// or as many as the link lends. It is valid while the lock is held.
func (c *Conn) claim(n int) ([]byte, error) {
	c.sendOpen(false)
	_, err := c.awaitRoom(n)
	b := c.out.open
	c.out.open = nil
	return b, err
}

// advertise sends head and opens the offer of span, which follows it. As much
// of head as may and can travels in the SrcAvail itself.
func (c *Conn) advertise(head []byte, span link.Span) (n int, err error) {
	z, o := c.zc, &c.zc.out
	for {
		rest := head[n:]
		b, err := c.claim(srcAvailLen + len(rest))
		if err != nil {
			return n, err
		}
		switch body := b[headerLen:]; {
		case z.push && !o.pipelined:
			o.pipelined = true
			c.commit(b, midModeChange, headerLen+copy(body, []byte{modePipelined, 0, 0, 0}), false)
		case z.push && len(rest) > 0, len(body) < srcAvailLen+len(rest):
			if !z.push {
				rest = rest[:len(rest)-1]
			}
			k := copy(body, rest)
			c.commit(b, midData, headerLen+k, false)
			n += k
		default:
			putSpan(body, span.After(-len(rest)))
			c.commit(b, midSrcAvail, headerLen+srcAvailLen+copy(body[srcAvailLen:], rest), false)
			o.open, o.total, o.moved, o.cancelled = true, span.Len, 0, false
			return len(head), nil
		}
	}
}

// awaitOffer returns when the offer has ended, or the connection.
func (c *Conn) awaitOffer() {
	o, w := &c.zc.out, &c.writer
	for o.open && !c.ending.gone {
		switch {
		case c.stopping(w) && !o.cancelled:
			o.cancelled, o.target = true, link.Span{}
			c.owe(dueSrcAvailCancel)
		case o.target.Len > 0:
			c.push()
		default:
			c.awaitTransfer(w, link.Message)
		}
	}
	c.endOffer()
}

func (c *Conn) endOffer() {
	z := c.zc
	z.out.open, z.out.target = false, link.Span{}
	z.due &^= dueSrcAvailCancel
}

// push writes to the peer's SinkAvail, and answers it.
func (c *Conn) push() {
	o, w := &c.zc.out, &c.writer
	o.pushing, o.recalled = true, false
	n := 0
	for n < o.target.Len && !o.recalled && !c.stopping(w) {
		k := o.region.Move(o.moved+n, o.target.After(n))
		if n += k; k == 0 {
			c.awaitTransfer(w, link.Room)
		} else if n < o.target.Len {
			c.awaitRequests(w) // the last part has RdmaWrCompl right behind it
		}
	}
	o.pushed, o.pushKey = n, o.target.Key
	o.pushing, o.target = false, link.Span{}
	if n > 0 {
		c.owe(dueRdmaWrCompl)
	} else {
		c.owe(dueSinkCancelAck)
	}
	c.sendDue()
}

// advance counts n more bytes as the peer's.
func (c *Conn) advance(n int) {
	o := &c.zc.out
	if o.moved += n; o.moved == o.total {
		c.endOffer()
	}
}

func (c *Conn) receiveRdmaRdCompl(n uint32) error {
	o := &c.zc.out
	if !o.open || c.zc.push {
		return unexpected("RdmaRdCompl")
	}
	if left := uint32(o.total - o.moved); n > left {
		return violation("RdmaRdCompl's count", n, left)
	}
	c.advance(int(n))
	return nil
}

func (c *Conn) receiveSendSm() error {
	z, o := c.zc, &c.zc.out
	if !o.open || o.target.Len > 0 || z.due&(dueRdmaWrCompl|dueSinkCancelAck) != 0 {
		return unexpected("SendSm")
	}
	c.endOffer()
	return nil
}

func (c *Conn) receiveSinkAvail(span link.Span) error {
	z, o := c.zc, &c.zc.out
	if !o.open || !z.push || o.target.Len > 0 || z.due&(dueRdmaWrCompl|dueSinkCancelAck) != 0 {
		return unexpected("SinkAvail")
	}
	if left := o.total - o.moved; span.Len == 0 || span.Len > left {
		return violation("SinkAvail's length", span.Len, left)
	}
	if !o.cancelled { // or else our SrcAvailCancel voids it
		o.target = span
	}
	return nil
}

// receiveSinkAvailCancel gives no answer if another has crossed the cancel.
func (c *Conn) receiveSinkAvailCancel() {
	switch o := &c.zc.out; {
	case o.pushing:
		o.recalled = true
	case o.target.Len > 0:
		o.target = link.Span{}
		c.owe(dueSinkCancelAck)
	}
}
