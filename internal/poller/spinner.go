package poller

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/cpu"
)

const (
	// spinLimit bounds one spin.
	spinLimit = 20 * time.Microsecond

	// A message that was waited for by spinning earns this much further spinning,
	// which is a fraction of what it would have cost through the kernel. A busy
	// link thus rides out a pause of its peer. Were it to sleep, the kernel would
	// tend to wake it on the peer's core, and leave both there for milliseconds.
	earnedPerMessage = time.Microsecond
	maxEarned        = 5 * time.Millisecond

	// watchEvery is the longest that spinning leaves the network unwatched.
	watchEvery = 4 * time.Millisecond

	// looksPerClock is how often a spinner looks between readings of the clock.
	looksPerClock = 32
)

var (
	spinners   atomic.Int32
	lastWaiter atomic.Uint32 // the id of the Spinner that last called Begin, until its End
	spinnerIDs atomic.Uint32
)

// Spinner is one link's right to busy-wait. The zero value is ready. Its
// methods must not run concurrently.
type Spinner struct {
	id    uint32
	spins uint32
	tries backoff
	core  yielder

	earned time.Duration
	again  bool // the last spin missed, and another has been paid for
}

// Begin reports whether to spin. If so, Spin must follow.
func (s *Spinner) Begin() bool {
	if s.id == 0 {
		s.id = spinnerIDs.Add(1)
		bequest.Lock()
		s.spins, s.core = bequest.spins, bequest.core
		bequest.Unlock()
		s.core.sharing = 0 // the peer may be another
	}
	// Half of the processors stay with the program.
	limit := max(procs.Load()/2, 1)
	if limit == 1 && lastWaiter.Load() != s.id {
		// Connections are taking turns, and the next is probably runnable.
		if lastWaiter.Swap(s.id) != 0 && shared.running.Load() {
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
	if s.spins++; s.spins%16 == 0 {
		s.breathe(now())
	}
	hit := s.spin(ready)
	spinners.Add(-1)
	// A program's only processor has other things to do.
	if s.again = !hit && s.earned >= spinLimit && procs.Load() > 1; s.again {
		s.earned -= spinLimit
	} else {
		s.tries.record(hit)
	}
	return hit
}

// Earn credits the link with messages that spinning has served.
func (s *Spinner) Earn(messages uint32) {
	s.earned = min(s.earned+time.Duration(messages)*earnedPerMessage, maxEarned)
}

// Again reports, once, that the last spin missed and has earned another.
func (s *Spinner) Again() bool {
	again := s.again
	s.again = false
	return again
}

// End says that the link has closed, and so is not the next to have its turn.
func (s *Spinner) End() {
	if s.id != 0 && lastWaiter.CompareAndSwap(s.id, 0) {
		bequest.Lock()
		bequest.spins, bequest.core = s.spins, s.core
		bequest.Unlock()
	}
}

// bequest is what a new Spinner takes over from the last that ended. Without it,
// a run of short connections would spin without ever stopping to breathe.
var bequest struct {
	sync.Mutex
	spins uint32
	core  yielder
}

// watchedAt is when we last made sure that a thread is watching the network and
// the timers, or zero if a thread has since left that post to run us.
var watchedAt atomic.Int64

// breathe lets the rest of the program run. A goroutine whose spins all succeed
// would otherwise never enter the scheduler, Go's or the kernel's.
func (s *Spinner) breathe(t time.Duration) {
	s.core.breathe(t)
	if procs.Load() == 1 {
		netTurn.takeIfDue(t, 0)
	} else if t-time.Duration(watchedAt.Load()) >= watchEvery {
		// Go does not replace a thread that wakes from the netpoller with work
		// to do, until 10 ms later or until a goroutine is started.
		watchedAt.Store(int64(t))
		go refreshProcs()
	}
}

func (s *Spinner) spin(ready func() bool) bool {
	s.core.spent = false
	for start := time.Duration(0); ; {
		looks := looksPerClock
		if s.core.sharing > 0 || s.core.yielded {
			looks = 1
		}
		for range looks {
			hit := ready()
			if s.core.looked(hit); hit {
				return true
			}
			cpu.Pause()
		}
		t := now()
		if start == 0 {
			start = t
		}
		late := t-start >= spinLimit
		if late {
			s.core.sharing = 0
		}
		if !s.core.offer(t, late) && late {
			return false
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
