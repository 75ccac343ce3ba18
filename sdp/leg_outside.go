//go:build sdprun

package sdp

import "github.com/sdpnet/sdpnet/internal/link"

// This file is for a program whose own threads do the waiting, on shared memory.

// Look takes in what has arrived. open says that the peer's run may bring more, and then
// it first calls arm, unless that is nil. stamp changes with each message.
func (k *Leg) Look(arm func(link.Link)) (unread, open bool, stamp uint64) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if arm != nil && !c.ending.gone && !c.in.unread() {
		arm(c.link)
	}
	c.receiveAll()
	c.sendDue()
	c.watchUnread()
	return c.in.unread() && !c.reader.barred, c.runIsOpen(), c.count.MessagesReceived
}

func (c *Conn) runIsOpen() bool { return !c.ending.gone && !c.reader.barred && c.anchored.peerInRun() }

// AwaitBytes returns once Look has bytes to report, or the run is over. Calls must not overlap.
func (k *Leg) AwaitBytes() {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sleeper = nil // the direct bell is the program's
	for c.receiveAll(); !c.in.unread() && c.runIsOpen(); c.receiveAll() {
		c.wait(&c.reader, link.Message, false)
	}
	c.sendDue()
	c.stoppedListening()
}

// ReadSome copies the bytes that are there. open is as Look's.
func (k *Leg) ReadSome(p []byte, peek bool) (n int, open bool) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reader.barred || c.ending.closed {
		return 0, false
	}
	c.receiveAll()
	n = c.copyUnread(p)
	taken := n
	if peek {
		taken = 0
	}
	if n > 0 && !c.claimBytes(taken) {
		n = 0
	} else {
		c.dropUnread(taken)
	}
	c.sendDue()
	c.watchUnread()
	return n, c.runIsOpen()
}

// claimBytes reports whether the next n bytes are ours to take. If not, the run is over.
func (c *Conn) claimBytes(n int) bool {
	tracker, ok := c.link.(link.ReadTracker)
	if !ok {
		return false
	}
	ours, _ := tracker.Claims()
	if ours.CompareAndSwap(c.count.BytesReceived, c.count.BytesReceived+uint64(n)) {
		return true
	}
	if c.receiveAll(); c.runIsOpen() {
		c.fail(violation("claim", ours.Load(), c.count.BytesReceived))
	}
	return false
}

// WriteSome sends as many as fit of the total bytes that next copies out.
func (k *Leg) WriteSome(total int, next func([]byte) int) (n int, err error) {
	c, o := &k.c, &k.c.out
	for err = c.beginLegWrite(); err == nil && n < total; {
		if c.writeError() == nil && !c.openMessage(total-n) {
			c.receiveAll()
			c.sendDue()
		}
		if err = c.writeError(); err != nil || !c.openMessage(total-n) {
			break
		}
		copied := next(o.open[o.used:min(len(o.open), o.used+total-n)])
		n += copied
		c.filled(copied, total-n)
	}
	c.sendOpen(false)
	return n, c.endLegWrite(err)
}

func (c *Conn) openMessage(n int) bool {
	o := &c.out
	if o.open == nil && c.win.credits() >= dataCredits {
		o.open, o.used = c.link.Reserve(headerLen+min(n, o.maxPayload)), headerLen
	}
	return o.open != nil
}
