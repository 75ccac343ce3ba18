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

func countMove(to config.Transport, cause string) {
	if to == config.TCP {
		status.MovedDown.Add(status.Cause{cause})
	} else {
		status.MovedUp.Add(1)
	}
}
