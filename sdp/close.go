package sdp

import (
	"errors"
	"io"
	"math"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// ending is how far each end has gone in closing.
type ending struct {
	closed       bool // Close was called
	readShut     bool
	writeShut    bool
	resetOnClose bool

	eof    bool // the peer will send no more, and nothing that it sent was lost
	gone   bool // no message will move again
	failed bool // gone by our own verdict, so the link is still up

	err      error // why it is gone; nil only if eof is set
	reported bool  // a call has returned err
	grace    bool  // see errGrace
}

// cause is the error for a handshake on a link that is gone.
func (e *ending) cause() error {
	if e.err != nil {
		return e.err
	}
	return syscall.ECONNRESET
}

// linkEnded records the error that came after the link's last message.
func (c *Conn) linkEnded(err error) {
	e := &c.ending
	if c.anchored != nil {
		c.legEnded(err)
		return
	}
	if errors.Is(err, io.EOF) && c.zc.offered() {
		err = syscall.ECONNRESET // the offer's bytes are lost
	}
	if w, ok := c.link.(link.ReadTracker); ok && errors.Is(err, io.EOF) {
		if mark, died := w.PeerMark(); died && mark.Read < c.count.BytesSent {
			c.fail(syscall.ECONNRESET) // as TCP does, so that the loss shows
			return
		}
	}
	clean := errors.Is(err, io.EOF) || e.eof && errors.Is(err, syscall.ECONNRESET)
	if clean {
		e.eof, e.grace = true, true
	} else {
		e.err = err
		e.failed = errors.Is(err, syscall.EPROTO)
	}
	c.stop()
}

// fail ends the connection because of a message that the peer sent.
func (c *Conn) fail(err error) {
	e := &c.ending
	e.failed = true
	// After its FIN, TCP reports a reset as EPIPE, and only to writers.
	if !e.eof || !errors.Is(err, syscall.ECONNRESET) {
		e.err = err
	}
	c.stop()
}

func (c *Conn) stop() {
	c.ending.gone = true
	c.out.pending = 0
	if c.anchored != nil {
		c.stopLeg()
	}
	c.wake(&c.reader)
	c.wake(&c.writer)
}

// releaseEarly gives back a link that is gone without waiting for Close, if the
// link needs that or the peer has yet to learn of the end. Unread bytes stay.
func (c *Conn) releaseEarly() {
	if l := c.takeEndedLink(); l != nil {
		go l.Close(link.Abandon)
	}
}

// takeEndedLink returns the link for releaseEarly to close, or nil.
func (c *Conn) takeEndedLink() link.Link {
	if c.lent > 0 || !c.ending.failed && c.link.Pressure() != link.Urgent {
		return nil
	}
	if c.anchored != nil && c.ending.closed {
		c.in.held = heldQueue{}
		c.in.spill.clear()
	}
	l := c.link
	if c.anchored != nil && c.anchored.remote == nil {
		c.link = released{} // the peer must not write over bytes that it may yet take back
	}
	c.spillHeld(math.MaxInt)
	c.ending.failed = false
	c.takeLink()
	return l
}

func (c *Conn) takeLink() link.Link {
	l := c.link
	c.link, c.sleeper, c.in.mark = released{}, nil, nil
	c.out.open = nil
	return l
}

// resetsOnData reports whether the program has shut both directions. TCP answers
// bytes that come then with a reset.
func (c *Conn) resetsOnData() bool { return c.ending.readShut && c.ending.writeShut }

// CloseRead makes Read return EOF instead of blocking.
func (c *Conn) CloseRead() error { return c.shutdown(&c.ending.readShut, &c.reader) }

// CloseWrite sends end of file, and leaves the other direction open.
func (c *Conn) CloseWrite() error {
	raceRelease()
	return c.shutdown(&c.ending.writeShut, &c.writer)
}

func (c *Conn) shutdown(shut *bool, w *waiter) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := &c.ending
	if e.closed {
		return net.ErrClosed
	}
	c.receiveAll()
	over := e.gone && !e.grace || e.eof && e.writeShut
	if w == &c.writer && !e.writeShut && !e.gone {
		c.out.pending |= pendingDisConn
	}
	*shut = true
	c.wake(w)
	c.armAndSend()
	if over {
		return syscall.ENOTCONN
	}
	return nil
}

// Close ends the connection. What was written still arrives. If there is unread
// data, the peer is reset.
func (c *Conn) Close() error { return c.close(false) }

// Abort is a Close that resets the peer.
func (c *Conn) Abort() { _ = c.close(true) }

// closeWait bounds Close's wait for a link that has no room for a last message.
const closeWait = time.Second

func (c *Conn) close(reset bool) error {
	raceRelease()
	e := &c.ending
	c.mu.Lock()
	if e.closed {
		c.mu.Unlock()
		return net.ErrClosed
	}
	e.closed = true
	c.wake(&c.reader)
	c.wake(&c.writer)
	if c.zc.transferring() {
		c.closeAfterTransfers(reset)
	} else {
		c.mu.Unlock()
		c.finishClose(reset)
	}
	return nil
}

func (c *Conn) finishClose(reset bool) {
	// Calls in progress may be using link buffers. They have been woken, and
	// later ones fail at once, so they need not wait for the rest.
	c.wmu.Lock()
	c.rmu.Lock()
	c.mu.Lock()
	c.rmu.Unlock()
	c.wmu.Unlock()
	c.receiveAll()
	e, how := &c.ending, link.Graceful
	switch {
	case e.gone:
		how = link.Abandon
	case reset || e.resetOnClose || c.in.unread() || c.zc.offered():
		how = link.Reset
		c.out.pending = c.out.pending&pendingDisConn | pendingAbort
	case e.writeShut:
		c.out.pending &= pendingDisConn | pendingDirect
	default:
		c.out.pending = c.out.pending&pendingDirect | pendingDisConn
	}
	c.sendLast()
	e.gone, e.failed = true, false
	l := c.takeLink()
	c.in.held = heldQueue{}
	c.in.spill.clear()
	c.leaveBudget()
	c.stopTimers()
	c.mu.Unlock()

	l.Close(how)
}

// sendLast sends the open message, the count that ends the peer's zero-copy
// Write, and the pending DisConn or AbortConn.
func (c *Conn) sendLast() {
	c.sendOpen(false)
	c.link.Flush()
	c.grow.wanted, c.grow.promised = 0, 0
	for waited := false; ; waited = true {
		want := c.sendControl()
		if c.out.pending&(pendingDisConn|pendingAbort|pendingDirect) == 0 || waited && c.writer.expired {
			return
		}
		if !waited {
			c.setDeadline(&c.writer, time.Now().Add(closeWait))
		}
		c.out.needCredit = false
		c.wait(&c.writer, want, false)
	}
}

func (c *Conn) stopTimers() {
	c.reader.deadline, c.writer.deadline = time.Time{}, time.Time{}
	for _, t := range [...]*time.Timer{c.reader.timer, c.writer.timer, c.ticker, c.out.gather.timer} {
		if t != nil {
			t.Stop()
		}
	}
}

// released stands in for a link that has been given back.
type released struct{}

func (released) Start(link.Handler)         {}
func (released) Reserve(int) []byte         { return nil }
func (released) Commit(int, bool)           {}
func (released) Flush()                     {}
func (released) Next() ([]byte, error)      { return nil, net.ErrClosed }
func (released) Release(int)                {}
func (released) Posted() int                { return 0 }
func (released) RecvSize() int              { return link.MinRoom }
func (released) Pressure() link.Pressure    { return link.Relaxed }
func (released) Nudge()                     {}
func (released) PrepareSpin(link.Want) bool { return false }
func (released) Spin()                      {}
func (released) Arm(link.Want) bool         { return false }
func (released) Memory() int                { return 0 }
func (released) Close(link.End)             {}
