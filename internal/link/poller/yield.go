package poller

import "time"

const (
	// yieldEvery is the longest that a busy wait keeps its processor from a
	// thread that has woken up behind it.
	yieldEvery = 200 * time.Microsecond

	// sharingTries is how many yields in a row may bring nothing before we stop
	// believing that the peer is on our processor.
	sharingTries = 4

	// A yield that takes longer than lostSlice gave a time slice to a thread that
	// had nothing for us.
	lostSlice = 700 * time.Microsecond
)

// yielder calls sched_yield by need. The thread that a wait is for may be queued
// on the same processor, so a wait that is about to fail yields once. If that
// brings the answer, waits yield at once for as long as it goes on doing so.
// Yielding any sooner mostly runs the runtime's idle threads.
type yielder struct {
	sharing    uint8         // how many more yields may bring nothing before we stop
	gaveWay    bool          // the last step was a yield, and another thread ran
	lastResort bool          // this wait has had its one yield
	yields     uint8         // counts them, so that every eighth is checked
	last       time.Duration // when the last yield ended

	// lent is the time in short yields that takeLent has not returned yet. The
	// processor did other work meanwhile, so no account is charged for it.
	lent time.Duration
}

// looked records what a look found.
func (y *yielder) looked(hit bool) {
	if hit {
		if y.lastResort = false; y.gaveWay {
			y.sharing = sharingTries
		}
	}
	y.gaveWay = false
}

// yieldToPeer yields if the peer may need this processor, and reports whether it
// did. late says that the wait is about to fail.
func (y *yielder) yieldToPeer(t time.Duration, late bool) bool {
	switch {
	case y.sharing > 0:
		y.sharing--
	case late && !y.lastResort:
		y.lastResort, y.yields = true, 0
	default:
		return false
	}
	// A yield's duration does not tell whether it ran anyone, so now and then
	// ask the kernel.
	if y.yields++; y.yields%8 != 1 {
		y.yield(t)
		y.gaveWay = true
		return true
	}
	before := threadSwitches()
	y.yield(t)
	if y.gaveWay = threadSwitches() != before; !y.gaveWay {
		y.sharing = 0
	}
	return true
}

// yieldIfDue yields if it has been long, and returns the time after that. The
// kernel would leave a woken thread waiting until our time slice ends.
func (y *yielder) yieldIfDue(t time.Duration) time.Duration {
	if y.last == 0 {
		y.last = t
	} else if t-y.last >= yieldEvery {
		y.yield(t)
		return y.last
	}
	return t
}

func (y *yielder) yield(t time.Duration) {
	YieldThread()
	if y.last = now(); y.last-t < lostSlice {
		y.lent += y.last - t
	}
}

func (y *yielder) takeLent() time.Duration {
	lent := y.lent
	y.lent = 0
	return lent
}
