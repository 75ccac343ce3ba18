package sdp

import (
	"errors"
	"io"

	"github.com/sdpnet/sdpnet/internal/link"
)

// inbound is the receiving direction. Unread bytes are those in spill, and
// then those in held.
type inbound struct {
	held  heldQueue
	spill spillQueue
	limit int // on spill

	// nextRead is the size of the last Read, which the next will probably have too.
	// It is zero during a Read.
	nextRead int

	draining   bool   // the oldest bytes are being copied without the lock
	stalled    bool   // the application has stopped reading
	overBudget bool   // the connection may be among budgetWaiters
	readAtTick uint64 // BytesReceived when the ticker was started

	mark *link.Mark // see link.ReadTracker

	confirming, confirmed bool

	// net/http parks a one-byte Read beside each request and cancels it with a
	// deadline. Spinning for such a Read only delays the handler.
	probing bool
}

func (in *inbound) unread() bool { return in.spill.size > 0 || !in.held.empty() }

// Read is net.Conn's.
func (c *Conn) Read(p []byte) (int, error) {
	c.rmu.Lock()
	c.mu.Lock()
	c.in.nextRead = 0
	n, err := c.read(p)
	if c.in.nextRead = len(p); !c.in.held.empty() && c.in.shortOfNextRead() {
		c.spillIfBlocked() // a peer that is stuck already will not say so again
		c.sendDue()
	}
	c.mu.Unlock()
	c.rmu.Unlock()
	raceAcquire()
	return n, err
}

func (c *Conn) read(p []byte) (int, error) {
	if len(p) == 0 && !c.ending.closed {
		return 0, nil
	}
	b, err := c.awaitData(len(p) > 1 || !c.in.probing)
	if len(p) == 1 {
		c.in.probing = err != nil
	}
	for ; err != nil; b, err = c.awaitData(true) {
		if !errors.Is(err, errOffered) {
			return 0, err
		}
		if n := c.take(p); n > 0 {
			return n, nil
		}
	}
	n := 0
	for {
		var k int
		if min(len(b), len(p)-n) < unlockedCopy {
			k = copy(p[n:], b)
		} else {
			c.in.draining = true
			c.lend()
			k = copy(p[n:], b)
			c.reclaim()
			c.in.draining = false
		}
		c.consume(k)
		for n += k; k > 0 && n < len(p) && !c.in.unread(); n += k {
			k = c.readShort(p[n:])
		}
		if n == len(p) {
			return n, nil
		}
		if b = c.peek(); b == nil {
			c.sendDue()
			return n, nil
		}
	}
}

// Drain waits for data as Read does, and lends some of it to use, which returns
// how many bytes it took. use must not wait on anything but a local disk, nor
// keep the slice, and the peer can change the bytes under it.
func (c *Conn) Drain(use func([]byte) int) (int, error) {
	c.rmu.Lock()
	defer c.rmu.Unlock()
	defer raceAcquire()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.drain(use)
}

func (c *Conn) drain(use func([]byte) int) (int, error) {
	b, err := c.awaitCopied()
	if err != nil {
		return 0, err
	}
	return c.lendUnread(b, use), nil
}

// TryDrain is a Drain for a caller that must not wait. Where Drain would wait or
// fail, it returns 0 without calling use.
func (c *Conn) TryDrain(use func([]byte) int) int {
	if !c.rmu.TryLock() {
		return 0
	}
	defer c.rmu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tryDrain(use)
}

func (c *Conn) tryDrain(use func([]byte) int) int {
	if c.interrupted(&c.reader) != nil {
		return 0
	}
	b := c.peek()
	if b == nil {
		c.sendDue()
		return 0
	}
	return c.lendUnread(b, use)
}

// lendUnread lends use the bytes that peek returned, and drops those it took.
func (c *Conn) lendUnread(b []byte, use func([]byte) int) int {
	raceAcquire()
	c.in.draining = true
	c.lend()
	n := use(b)
	c.reclaim()
	c.in.draining = false
	c.consume(n)
	return n
}

// awaitCopied is awaitData for a caller that has no buffer for zero copy.
func (c *Conn) awaitCopied() ([]byte, error) {
	b, err := c.awaitData(true)
	for errors.Is(err, errOffered) {
		c.decline()
		b, err = c.awaitData(true)
	}
	return b, err
}

// awaitData blocks until it can return the oldest unread bytes.
func (c *Conn) awaitData(spin bool) ([]byte, error) {
	for {
		if err := c.interrupted(&c.reader); err != nil {
			return nil, err
		}
		if b := c.peek(); b != nil {
			return b, nil
		}
		c.sendDue()
		switch e := &c.ending; {
		case c.in.unread():
			continue
		case c.anchored != nil && (e.gone || !c.anchored.peerInRun()):
			return nil, ErrLeft
		case e.eof && c.anchored == nil:
			return nil, io.EOF
		case e.gone:
			// Unlike TCP's, this error is not replaced by EOF once reported.
			e.reported = true
			return nil, e.err
		case c.zc.offered():
			return nil, errOffered
		case e.readShut:
			return nil, io.EOF
		}
		if c.out.gather.active {
			c.stopGathering() // the answer cannot come before the question has left
		}
		c.wait(&c.reader, link.Message, spin)
	}
}

// peek returns the oldest unread bytes, or nil if none have arrived.
func (c *Conn) peek() []byte {
	if c.in.spill.size > 0 {
		return c.in.spill.peek()
	}
	for range c.win.full + spareBuffers + 1 {
		if !c.in.held.empty() {
			return c.in.held.first().data
		}
		if !c.receiveOne() {
			break
		}
	}
	// A failure in receiveOne may have moved what was held.
	if c.in.spill.size > 0 {
		return c.in.spill.peek()
	}
	if !c.in.held.empty() {
		return c.in.held.first().data
	}
	return nil
}

// countRead counts n bytes as read by the application.
func (c *Conn) countRead(n int) {
	c.count.BytesReceived += uint64(n)
	c.in.stalled = c.in.stalled && n == 0
	if c.in.mark != nil {
		c.in.mark.Read = c.count.BytesReceived
	}
}

// consume drops n of the bytes that peek returned.
func (c *Conn) consume(n int) {
	c.countRead(n)
	if c.in.spill.size > 0 {
		c.in.spill.consume(n)
		if !c.in.held.empty() {
			c.tickSoon() // they may fit now, if the application stops again
		}
	} else if m := c.in.held.first(); n < len(m.data) {
		m.data = m.data[n:]
	} else {
		c.link.Release(c.in.held.pop())
	}
	c.sendDue()
}

// Unread takes in what has arrived, and counts the bytes that wait for Read.
func (c *Conn) Unread() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	return c.unread()
}

func (c *Conn) unread() int {
	n := c.in.spill.size
	for _, m := range c.in.held.items[c.in.held.head:] {
		n += len(m.data)
	}
	return n
}
