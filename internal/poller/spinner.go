package poller

import (
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/cpu"
)

const (
	// spinLimit bounds one spin.
	spinLimit = 20 * time.Microsecond

	// looksPerClock is how often a spinner looks between readings of the clock.
	looksPerClock = 32
)

var (
	spinners   atomic.Int32
	lastWaiter atomic.Uint32 // the id of the Spinner that last called Begin
	spinnerIDs atomic.Uint32
)

// Spinner is one link's right to busy-wait. The zero value is ready. Its
// methods must not run concurrently.
type Spinner struct {
	id    uint32
	spins uint32
	tries backoff
	core  yielder
}

// Begin reports whether to spin. If so, Spin must follow.
func (s *Spinner) Begin() bool {
	if s.id == 0 {
		s.id = spinnerIDs.Add(1)
		refreshProcsIfUnknown()
	}
	// Half of the processors stay with the program.
	limit := max(procs.Load()/2, 1)
	if limit == 1 && lastWaiter.Load() != s.id {
		// Connections are taking turns, and the next is probably runnable.
		lastWaiter.Store(s.id)
		if shared.running.Load() {
			return false
		}
	}
	if crowded() || !s.tries.allow() {
		return false
	}
	if spinners.Add(1) > limit {
		spinners.Add(-1)
		return false
	}
	return true
}

// Spin calls ready until it returns true or time is up, and reports which.
func (s *Spinner) Spin(ready func() bool) bool {
	if s.spins++; s.spins%16 == 0 && procs.Load() == 1 {
		netTurn.takeIfDue(now(), 0)
	}
	hit := s.spin(ready)
	spinners.Add(-1)
	s.tries.record(hit)
	return hit
}

func (s *Spinner) spin(ready func() bool) bool {
	var start time.Duration
	for {
		looks := looksPerClock
		if s.core.sharing {
			looks = 1
		}
		for range looks {
			if ready() {
				s.core.hit()
				return true
			}
			cpu.Pause()
		}
		t := now()
		if start == 0 {
			start = t
		}
		if t-start >= spinLimit {
			s.core = yielder{}
			return false
		}
		if s.core.due(t - start) {
			s.core.yield(t, t-start)
		}
	}
}

// backoff spaces out the tries of something that keeps failing.
type backoff struct {
	misses uint8
	skip   uint16
}

const maxMisses = 8

func (b *backoff) allow() bool {
	if b.skip > 0 {
		b.skip--
		return false
	}
	return true
}

func (b *backoff) record(hit bool) {
	if hit {
		b.misses /= 2
		return
	}
	b.skip = 1<<b.misses - 1
	b.misses = min(b.misses+1, maxMisses)
}
