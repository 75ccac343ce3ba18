package sdp

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// direct is the zero-copy state of a connection. The two directions are
// independent. docs/zero-copy.md has the protocol.
type direct struct {
	link link.Direct
	policy

	out source
	in  sink
	due due

	idle chan struct{} // for a Close that waits: closed when no transfer is active
}

// transfer is the time for which a Read or a Write lends its buffer to the link.
type transfer struct {
	active  bool
	waiting bool // blocked in awaitTransfer

	region  link.Region
	key     link.Key
	exposed bool // the peer can use key

	interrupt context.CancelFunc // set while registering

	// An interrupted call waits for its peer until giveUpAt.
	giveUpAt time.Time
	giveUp   *time.Timer
}

const (
	// cancelWait is how long a call that is past its deadline waits for the peer
	// to let go of its buffer. After Close it waits closeWait.
	cancelWait = 5 * time.Second

	// legCancelWait is that for a Leg, whose anchor can take over.
	legCancelWait = 250 * time.Millisecond

	// closeLinger is how long Close waits for that, before it leaves the rest to a
	// goroutine.
	closeLinger = 50 * time.Millisecond
)

var errNoAnswer = fmt.Errorf("%w: the peer did not answer the cancelling of a zero-copy transfer", syscall.ECONNRESET)

// ZeroCopyForced reports whether the settings ask for zero copy wherever it is
// possible. Fill and Drain always copy, so such a caller should not use them.
func (c *Conn) ZeroCopyForced() bool { return c.zc != nil && c.zc.forced }

func (c *Conn) transferOf(w *waiter) *transfer {
	if w == &c.reader {
		return &c.zc.in.transfer
	}
	return &c.zc.out.transfer
}

// stopping reports whether w's call should end as soon as it can.
func (c *Conn) stopping(w *waiter) bool {
	e := &c.ending
	return e.closed || e.gone || w.expired || w.barred || w == &c.writer && e.writeShut
}

// interruptRegistration is how a call that is not blocked on the link is woken.
func (c *Conn) interruptRegistration(w *waiter) {
	if t := c.transferOf(w); t.interrupt != nil && c.stopping(w) {
		t.interrupt()
	}
}

// beginTransfer registers b, and reports whether the transfer can go on.
// endTransfer must follow either way.
func (c *Conn) beginTransfer(w *waiter, b []byte, use link.Use) bool {
	t := c.transferOf(w)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	t.active, t.interrupt = true, cancel
	c.lend() // until endTransfer
	if use == link.LetWrite {
		// We cannot tell whether the peer wrote what it says that it did. What
		// the buffer held before must not pass for its data.
		clear(b)
	}
	region, err := c.zc.link.Register(ctx, b, use)
	c.mu.Lock()
	if t.interrupt = nil; err == nil {
		t.region = region
	}
	return err == nil && !c.stopping(w)
}

// expose opens the buffer to the peer, unless the call is interrupted first.
func (c *Conn) expose(w *waiter) (link.Span, bool) {
	for t := c.transferOf(w); !c.stopping(w); c.awaitTransfer(w, link.Room) {
		if span, room := t.region.Expose(); room {
			t.key, t.exposed = span.Key, true
			return span, true
		}
	}
	return link.Span{}, false
}

// awaitRequests reports whether all that the region has started has succeeded.
func (c *Conn) awaitRequests(w *waiter) bool {
	region := c.transferOf(w).region
	for region.Busy() {
		if c.ending.gone {
			return false
		}
		c.awaitTransfer(w, link.Message)
	}
	return true
}

// endTransfer returns once the buffer is the caller's alone.
func (c *Conn) endTransfer(w *waiter) {
	z, t := c.zc, c.transferOf(w)
	if t.region != nil {
		for t.exposed && !c.ending.gone && !t.region.Revoke() {
			c.awaitTransfer(w, link.Room)
		}
		clean := !c.ending.gone && c.awaitRequests(w)
		exposed := t.exposed && !clean
		t.exposed, t.giveUpAt = false, time.Time{}
		c.mu.Unlock()
		t.region.Release(exposed)
		c.mu.Lock()
	}
	if t.giveUp != nil {
		t.giveUp.Stop()
	}
	*t = transfer{giveUp: t.giveUp}
	c.lent--
	if z.idle != nil && !z.in.active && !z.out.active {
		close(z.idle)
		z.idle = nil
	}
	c.sendDue()
}

// awaitTransfer blocks until something may have changed. A call that should stop
// cannot simply return, so it is given a time limit.
func (c *Conn) awaitTransfer(w *waiter, want link.Want) {
	t := c.transferOf(w)
	if c.ending.gone {
		return
	}
	if c.stopping(w) {
		c.limitTransfer(t)
	}
	t.waiting = true
	c.wait(w, want, c.out.pending == 0) // a spin would hold back what is due
	t.waiting = false
}

func (c *Conn) limitTransfer(t *transfer) {
	limit := cancelWait
	if c.ending.closed {
		limit = closeWait
	} else if a := c.anchored; a != nil {
		limit = min(limit, legCancelWait*a.pace)
	}
	at := time.Now().Add(limit)
	if !t.giveUpAt.IsZero() && t.giveUpAt.Before(at) {
		return
	}
	if t.giveUpAt = at; t.giveUp != nil {
		t.giveUp.Reset(limit)
		return
	}
	t.giveUp = time.AfterFunc(limit, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case t.giveUpAt.IsZero() || time.Now().Before(t.giveUpAt) || c.ending.gone:
		case c.anchored != nil:
			c.cut(errNoAnswer)
		default:
			c.ending.err, c.ending.failed = errNoAnswer, true
			c.stop()
		}
	})
}

// wakeTransfers has the calls that wait in a transfer look again.
func (c *Conn) wakeTransfers() {
	if c.zc.in.waiting {
		c.wake(&c.reader)
	}
	if c.zc.out.waiting {
		c.wake(&c.writer)
	}
}

// closeAfterTransfers is the rest of a Close that has found a transfer active,
// whose end depends on the peer. It drops the lock.
func (c *Conn) closeAfterTransfers(reset bool) {
	idle, done := make(chan struct{}), make(chan struct{})
	c.zc.idle = idle
	c.mu.Unlock()
	go func() {
		<-idle
		c.finishClose(reset)
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeLinger):
	}
}

// The rest may be asked of a connection that has no zero copy.

func (z *direct) transferring() bool { return z != nil && (z.in.active || z.out.active) }

// sending reports whether a Write is in a transfer, which DisConn must follow.
func (z *direct) sending() bool { return z != nil && z.out.active }

// offered reports whether the peer's next bytes wait in its own memory.
func (z *direct) offered() bool { return z != nil && z.in.open }

// involved reports whether a Write of p may go uncopied, or would come in the
// middle of one that may.
func (z *direct) involved(p []byte) bool { return z != nil && (z.out.busy || len(p) >= z.least) }

// revoking reports whether the message that the link has just lent revoked a key.
func (z *direct) revoking() (revoked bool) {
	if z != nil {
		_, revoked = z.link.Revoked()
	}
	return revoked
}
