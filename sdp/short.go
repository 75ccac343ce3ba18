package sdp

// Small messages cost more in calls and locks than in copying, so the plain
// cases of Write and Read have short forms. Each does nothing unless it can do
// all that the general form would.

// canWriteShort reports whether p may go as one message, with only mu held. A call
// that holds wmu leaves mu only to wait, to fill an open message, or for zero copy.
func (c *Conn) canWriteShort(p []byte) bool {
	o, e := &c.out, &c.ending
	fits := len(p) > 0 && len(p) < unlockedCopy && len(p) <= o.maxPayload
	writable := !e.closed && !e.gone && !e.writeShut && !c.writer.expired && !c.writer.barred
	alone := !c.writer.waiting && o.open == nil && !c.zc.involved(p)
	return fits && writable && alone && !o.gather.asked && !o.gather.active && c.win.credits() >= dataCredits
}

// writeShort sends p as one message if nothing stands in the way.
func (c *Conn) writeShort(p []byte) bool {
	if !c.canWriteShort(p) {
		return false
	}
	n := headerLen + len(p)
	b := c.link.Reserve(n)
	if len(b) < n {
		return false
	}
	copy(b[headerLen:], p)
	c.count.BytesSent += uint64(len(p))
	c.commit(b, midData, n, false)
	c.sendDue()
	return true
}

// readBatch is the most messages that readShort takes between credit updates.
const readBatch = 16

// readShort copies out small Data messages that have arrived, and releases them
// together. Nothing may be held or spilled.
func (c *Conn) readShort(p []byte) (n int) {
	if e := &c.ending; c.zc.offered() || e.eof || e.gone || e.readShut || c.anchored != nil && !c.anchored.peerInRun() {
		return 0
	}
	var (
		m     []byte
		h     header
		err   error
		taken int
	)
	for ; taken < readBatch && n < len(p); taken++ {
		if m, err = c.link.Next(); len(m) <= headerLen || len(m) > min(headerLen+len(p)-n, unlockedCopy) {
			break
		}
		// A header that accept refuses changes nothing, so takeMessage will refuse it too.
		if h = parseHeader(m); h.mid != midData || int(h.length) != len(m) || c.zc.revoking() || c.win.accept(h) != nil {
			break
		}
		n += copy(p[n:], m[headerLen:])
		m = nil
	}
	if taken > 0 {
		c.link.Release(taken)
		c.count.MessagesReceived += uint64(taken)
		c.countRead(n)
	}
	c.takeMessage(m, err)
	c.sendDue()
	return n
}
