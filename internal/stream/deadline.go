package stream

import (
	"net"
	"os"
	"time"
)

// deadline is the program's deadline for one direction.
//
// To wake a call that is blocked on the anchor, we suspend the direction: the
// anchor's own deadline is put in the past. It stays there until a call next needs
// the anchor, so a stream that is on a link keeps only the link's timer.
type deadline struct {
	at        time.Time
	suspended bool
}

var longAgo = time.Unix(1, 0)

// SetDeadline is net.Conn's.
func (s *Stream) SetDeadline(t time.Time) error {
	if err := s.SetReadDeadline(t); err != nil {
		return err
	}
	return s.SetWriteDeadline(t)
}

// SetReadDeadline is net.Conn's.
func (s *Stream) SetReadDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return net.ErrClosed
	}
	if s.reading.at = t; s.leg != nil {
		_ = s.leg.conn.SetReadDeadline(t) // fails only once the link has been given back
	}
	if s.reading.suspended {
		return nil
	}
	return bare(s.anchor.SetReadDeadline(t))
}

// SetWriteDeadline is net.Conn's.
func (s *Stream) SetWriteDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return net.ErrClosed
	}
	if s.writing.at = t; s.leg != nil {
		_ = s.leg.conn.SetWriteDeadline(t) // likewise
	}
	if s.writing.suspended {
		return nil
	}
	return bare(s.anchor.SetWriteDeadline(t))
}

// suspend wakes the call that is blocked on the anchor in d's direction, or else
// the next one. The caller holds mu.
func (s *Stream) suspend(d *deadline, set func(time.Time) error) {
	if !d.suspended {
		d.suspended = true
		_ = set(longAgo) // fails only once closed
	}
}

// timedOut explains a timeout of the anchor. If it was a suspension, that ends,
// and the caller must look at the stream's state again before it waits.
func (s *Stream) timedOut(d *deadline, set func(time.Time) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case !d.suspended:
		return os.ErrDeadlineExceeded
	}
	d.suspended = false
	_ = set(d.at)
	return errAgain
}

// interrupted returns the error that comes before any look at the stream, for a
// call that will ask neither the anchor nor a link.
func (s *Stream) interrupted(d *deadline) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case !d.at.IsZero() && time.Until(d.at) <= 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}
