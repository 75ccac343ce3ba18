package sdp

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// legReading watches for bytes that lie unread, at no cost to a reader that is
// parked when its messages come.
type legReading struct {
	patience time.Duration
	lay      bool

	lookTimer    *time.Timer
	lookDue      time.Time
	unreadAtLook bool
	readAtLook   uint64
	elsewhere    uint64 // bytes that the program has read from the anchor
}

// AllowReads(false) makes Read, Drain and Await fail with ErrLeft, as they do at first.
func (k *Leg) AllowReads(allow bool) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reader.barred = !allow; !allow {
		c.wake(&c.reader)
	}
}

// Read is net.Conn's, but gives ErrLeft after the last byte of the peer's run.
func (k *Leg) Read(p []byte) (int, error) {
	c := &k.c
	c.mu.Lock()
	n, err := c.read(p)
	c.watchUnread()
	c.mu.Unlock()
	raceAcquire()
	return n, err
}

// Drain is Conn's.
func (k *Leg) Drain(use func([]byte) int) (int, error) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.watchUnread()
	return c.drain(use)
}

// TryDrain is Conn's.
func (k *Leg) TryDrain(use func([]byte) int) int {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.watchUnread()
	return c.tryDrain(use)
}

// Await waits until Peek has bytes to give.
func (k *Leg) Await() error {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.watchUnread()
	_, err := c.awaitCopied()
	return err
}

// CheckRead returns the error with which Read would fail at once, if there is one.
func (k *Leg) CheckRead() error {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.interrupted(&c.reader); err != nil {
		return err
	}
	defer c.watchUnread()
	if c.peek() == nil && !c.in.unread() && (c.ending.gone || !c.anchored.peerInRun()) {
		return ErrLeft
	}
	return nil
}

// Peek copies the oldest unread bytes, and leaves them unread.
func (k *Leg) Peek(p []byte) int {
	c := &k.c
	defer raceAcquire()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.sendDue()
	return c.copyUnread(p)
}

func (c *Conn) copyUnread(p []byte) (n int) {
	for i, chunk := range c.in.spill.chunks {
		if i == 0 {
			n += copy(p, c.in.spill.peek())
		} else {
			n += copy(p[n:], chunk.B)
		}
	}
	for _, m := range c.in.held.items[c.in.held.head:] {
		n += copy(p[n:], m.data)
	}
	return n
}

// Discard drops up to limit of the oldest unread bytes, which count as read.
func (k *Leg) Discard(limit int) (n int) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	n = c.dropUnread(limit)
	c.watchUnread()
	return n
}

func (c *Conn) dropUnread(limit int) (n int) {
	for n < limit && c.in.unread() {
		k := min(limit-n, len(c.peek()))
		c.consume(k)
		n += k
	}
	return n
}

// ReadElsewhere says that the program has read n bytes from the anchor.
func (k *Leg) ReadElsewhere(n int) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.elsewhere += uint64(n); c.in.mark != nil {
		c.in.mark.Elsewhere = a.elsewhere
	}
	c.watchUnread()
}

// SetPatience sets how long bytes may lie unread before News says so.
func (k *Leg) SetPatience(d time.Duration) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	a.patience, a.looking = d*a.pace, false
	c.watchUnread()
}

// stoppedListening follows whatever may have taken back the link's arm.
func (c *Conn) stoppedListening() {
	if a := c.anchored; a != nil {
		a.deaf = a.remote == nil && a.peerInRun()
		c.watchUnread()
	}
}

// watchUnread sees to it that we will notice bytes that lie unread.
func (c *Conn) watchUnread() {
	if a := c.anchored; !a.looking && (a.deaf || c.in.unread()) {
		c.lookSoon()
	}
}

func (c *Conn) lookSoon() {
	a := c.anchored
	if a.patience == 0 || c.reader.waiting || c.ending.closed {
		return // a Read that ends comes here again
	}
	a.looking, a.unreadAtLook, a.readAtLook = true, c.in.unread(), c.count.BytesReceived+a.elsewhere
	if a.lookDue = time.Now().Add(a.patience); a.lookTimer == nil {
		a.lookTimer = time.AfterFunc(a.patience, c.look)
	} else {
		a.lookTimer.Reset(a.patience)
	}
}

func (c *Conn) look() {
	c.mu.Lock()
	defer c.mu.Unlock()
	a := c.anchored
	if time.Now().Before(a.lookDue) {
		return // the timer was set again after it had fired
	}
	c.receiveAll()
	c.armAndSend()
	a.looking = false
	switch idle := a.readAtLook == c.count.BytesReceived+a.elsewhere; {
	case c.reader.waiting:
	case c.in.unread() && a.unreadAtLook && idle:
		a.lay, a.deaf = true, false
		a.announce()
	case c.in.unread() || !idle:
		c.lookSoon()
	default:
		// A remote link tells of every message anyway.
		a.deaf = a.peerInRun() && a.remote == nil && !c.ending.gone && !c.link.Arm(link.Message)
		c.watchUnread()
	}
}
