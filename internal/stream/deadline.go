package stream

import (
	"net"
	"os"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// deadline is the program's deadline for one direction, under mu.
//
// To wake a call that is blocked on the anchor, we suspend the direction: the
// anchor's own deadline is put in the past. It stays there until a call next needs
// the anchor, so a stream that is on a link keeps only the link's timer.
type deadline struct {
	at        time.Time
	suspended bool
}

var longAgo = time.Unix(1, 0)

// suspend wakes the call that is blocked on the anchor in d's direction, or else
// the next one.
func (d *deadline) suspend(set func(time.Time) error) {
	if !d.suspended {
		d.suspended = true
		_ = set(longAgo) // fails only once closed
	}
}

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
	if s.machine.Life != move.Open {
		return net.ErrClosed
	}
	s.reading.at = t
	if s.leg != nil {
		s.leg.SetReadDeadline(t)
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
	if s.machine.Life != move.Open {
		return net.ErrClosed
	}
	s.writing.at = t
	s.wakeWaiters()
	if s.leg != nil {
		s.leg.SetWriteDeadline(t)
	}
	if s.writing.suspended {
		return nil
	}
	return bare(s.anchor.SetWriteDeadline(t))
}

// timedOut explains a timeout of the anchor. If it was a suspension, that ends,
// and the caller must look at the stream's state again before it waits.
func (s *Stream) timedOut(d *deadline, set func(time.Time) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.machine.Life != move.Open:
		return net.ErrClosed
	case !d.suspended:
		return os.ErrDeadlineExceeded
	}
	d.suspended = false
	_ = set(d.at)
	return errAgain
}

// interrupted returns the error that comes before any look at the stream, for a
// call that will ask neither the anchor nor a link. The caller holds mu.
func (s *Stream) interrupted(d *deadline) error {
	switch {
	case s.machine.Life != move.Open:
		return net.ErrClosed
	case !d.at.IsZero() && time.Until(d.at) <= 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// earlier returns t, or a deadline that comes before it.
func earlier(t, deadline time.Time) time.Time {
	if !deadline.IsZero() && deadline.Before(t) {
		return deadline
	}
	return t
}
