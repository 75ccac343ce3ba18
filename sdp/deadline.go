package sdp

import (
	"net"
	"time"
)

// SetDeadline sets the deadlines of both directions.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadlines(t, true, true) }

// SetReadDeadline sets the deadline of pending and future Reads.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, true, false) }

// SetWriteDeadline sets the deadline of pending and future Writes.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, false, true) }

func (c *Conn) setDeadlines(t time.Time, read, write bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ending.closed {
		return net.ErrClosed
	}
	if read {
		c.setDeadline(&c.reader, t)
	}
	if write {
		c.setDeadline(&c.writer, t)
	}
	return nil
}

func (c *Conn) setDeadline(w *waiter, t time.Time) {
	var left time.Duration
	if !t.IsZero() {
		left = time.Until(t)
	}
	w.expired = !t.IsZero() && left <= 0
	if left <= 0 {
		if !w.deadline.IsZero() {
			w.deadline = time.Time{}
			w.timer.Stop()
		}
		if w.expired {
			c.wake(w)
		}
		return
	}
	w.deadline = t
	if w.timer == nil {
		w.timer = time.AfterFunc(left, func() { c.onDeadline(w) })
	} else {
		w.timer.Reset(left)
	}
}

// onDeadline may run late, for a deadline that has been replaced since.
func (c *Conn) onDeadline(w *waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !w.deadline.IsZero() {
		c.setDeadline(w, w.deadline)
	}
}
