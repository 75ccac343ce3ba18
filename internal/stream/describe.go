package stream

import (
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

var _ status.Anchored = (*Stream)(nil)

// Unread counts the bytes that have arrived on either path and not been read.
func (s *Stream) Unread() int {
	n := waiting(s.raw) + int(s.in.held.Load())
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leg != nil {
		n += s.leg.conn.Unread()
	}
	return n
}

// The causes for which a stream can end on TCP with nothing having failed.
const (
	causeShort      = "the connection ended before a link would have paid"
	causeUnfinished = "the connection ended while its link was being made"
)

// countStay counts a stream that has never moved, once. The caller holds mu.
func (s *Stream) countStay(cause string) {
	if h := &s.history; !h.stayCounted && len(h.moves) == 0 {
		h.stayCounted = true
		status.StayedOnTCP.Add(status.Cause{cause})
	}
}

// countEnd counts a stream that is being closed. The caller holds mu.
func (s *Stream) countEnd() {
	if s.leg != nil || s.pairing.cancel != nil {
		s.countStay(causeUnfinished)
	} else {
		s.countStay(causeShort)
	}
}

func countMove(to config.Transport, cause string) {
	if to == config.TCP {
		status.MovedDown.Add(status.Cause{cause})
	} else {
		status.MovedUp.Add(1)
	}
}
