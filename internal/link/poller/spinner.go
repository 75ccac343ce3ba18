package poller

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/cpu"
)

const (
	// spinStake is a Spinner's stake, and the length of one Spin. A wait that may
	// last longer is made of several, so that it notices a deadline or a Close.
	spinStake = 20 * time.Microsecond

	// looksPerClock is how often a spinner looks between readings of the clock.
	looksPerClock = 32

	// spinsPerClock is how often spins that succeed at once read the clock.
	spinsPerClock = 16
)

var spinnerIDs atomic.Uint32

// Spinner is one link's right to busy-wait. The zero value is ready. Its
// methods must not run concurrently.
type Spinner struct {
	id      uint32
	place   uint32 // the index of the seat that it had last, or will try next
	refused bool   // it did not get that seat at its last try
	account account

	// waited is how long the current wait has spun, if it may go on.
	waited time.Duration
	again  bool
}

// Begin reports whether to spin. If so, Spin must follow.
func (s *Spinner) Begin() bool {
	if s.id == 0 {
		s.id = spinnerIDs.Add(1)
		s.place = s.id % seatCount()
	}
	if !s.account.open(spinStake) {
		return false
	}
	// A link whose claim has not stood since its last wait leaves that seat to the
	// other, and tries its luck elsewhere.
	if count := seatCount(); s.place >= count || count > 1 && s.refused && seats[s.place].claimant.Load() != s.id {
		s.place = rand.Uint32N(count)
	}
	if s.refused = !seats[s.place].take(s.id); s.refused {
		s.waited = 0
	}
	return !s.refused
}

// Spin calls ready until it returns true or time is up, and reports which.
func (s *Spinner) Spin(ready func() bool) bool {
	seat := &seats[s.place]
	var spent time.Duration
	if seat.spins++; seat.spins%spinsPerClock == 0 {
		if t := now(); t > 0 {
			spent = seat.yielder.yieldIfDue(t) - t
			serveRuntime(t)
		}
	}
	hit, took := spin(&seat.yielder, ready)
	spent += took - seat.yielder.takeLent()
	seat.leave()

	if hit {
		s.account.book(sleepCost, spent)
		s.waited, s.again = 0, false
		return true
	}
	s.account.book(0, max(spent, spinStake))
	// A busy link rides out a pause of its peer. Were it to sleep, the kernel would
	// tend to wake it on the peer's core, and leave both there for milliseconds. But
	// a program's only processor has other things to do.
	s.waited += max(took, spinStake)
	if s.again = s.waited+spinStake <= s.account.limit(spinStake) && procs.Load() > 1; !s.again {
		s.waited = 0
	}
	return false
}

// Again reports, once, that the last spin missed and that its wait may go on.
func (s *Spinner) Again() bool {
	again := s.again
	s.again = false
	return again
}

// End says that the link has closed, and so is not the next to have its turn.
func (s *Spinner) End() {
	if s.id != 0 {
		seats[s.place].claimant.CompareAndSwap(s.id, 0)
	}
}

// spin looks for about spinStake. A spin that ends before it has read the clock
// counts as taking no time.
func spin(y *yielder, ready func() bool) (hit bool, took time.Duration) {
	y.lastResort = false
	for start, t := time.Duration(0), time.Duration(0); ; {
		looks := looksPerClock
		if y.sharing > 0 || y.gaveWay {
			looks = 1
		}
		for range looks {
			hit := ready()
			if y.looked(hit); hit {
				return true, t - start
			}
			cpu.Pause()
		}
		if t = now(); t < 0 {
			return false, 0
		} else if start == 0 {
			start = t
		}
		late := t-start >= spinStake
		if late {
			y.sharing = 0
		}
		if y.yieldToPeer(t, late) {
			t = y.last
		} else if late {
			return false, t - start
		}
	}
}
