//go:build sdpnet_moves

package stream

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/sdp"
)

var errForced = errors.New("a test asked for it")

// moveAtRandom ends runs, recalls bytes and cuts a remote link at random, for as long as
// the stream has leg.
func (s *Stream) moveAtRandom(leg *sdp.Leg) {
	if s.config.Settings.Moves != config.MoveAtRandom {
		return
	}
	time.AfterFunc(rand.N(20*time.Millisecond>>rand.N(8))*leg.Pace(), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.leg != leg || s.machine.Link != move.Live || s.machine.Life != move.Open {
			return
		}
		switch n := rand.N(32); {
		case n == 0 && s.remote:
			leg.Cut(errForced)
		case n < 8:
			s.record(tcp, errForced.Error())
			s.quitLink()
		case n < 16:
			s.feed(move.Recall, 0)
		case n < 20:
			s.leave()
		case n < 24:
			leg.StopWrites() // as if the link were full
		default:
			go s.onSilence()
		}
		s.review()
		s.moveAtRandom(leg)
	})
}
