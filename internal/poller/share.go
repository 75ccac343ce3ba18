package poller

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

var epoch = time.Now()

// now is a monotonic clock that never reads zero.
func now() time.Duration { return time.Since(epoch) + 1 }

// procs caches GOMAXPROCS, which takes a runtime lock to read.
var procs atomic.Int32

func refreshProcs() { procs.Store(int32(runtime.GOMAXPROCS(0))) }

const (
	// breathEvery is the longest that a busy wait keeps its processor from a
	// thread that has woken up behind it.
	breathEvery = 200 * time.Microsecond

	// sharingTries is how many yields in a row may bring nothing before we stop
	// believing that the peer is on our processor.
	sharingTries = 4

	// A yield that takes longer than hogged lost a time slice.
	hogged = 700 * time.Microsecond

	// crowdedDebt is the lost time that makes a crowd.
	crowdedDebt = 12 * time.Millisecond

	minCrowdedPause = 20 * time.Millisecond
	maxCrowdedPause = time.Second
)

// yielder calls sched_yield by need. The thread that a wait is for may be queued
// on the same processor, so a wait that is about to fail yields once. If that
// brings the answer, waits yield at once for as long as it goes on doing so.
// Yielding any sooner mostly runs the runtime's idle threads.
type yielder struct {
	sharing uint8 // how many more yields may fail before we stop
	yielded bool  // just now, and another thread ran
	spent   bool  // this wait has had its one yield
	yields  uint8
	last    time.Duration // when the last yield ended
}

// looked records what a look found.
func (y *yielder) looked(hit bool) {
	if hit {
		if y.spent = false; y.yielded {
			y.sharing = sharingTries
		}
	}
	y.yielded = false
}

// offer yields if that is due, and reports whether it did.
func (y *yielder) offer(t time.Duration, late bool) bool {
	switch {
	case y.sharing > 0:
		y.sharing--
	case late && !y.spent:
		y.spent, y.yields = true, 0
	default:
		return false
	}
	// A yield's duration does not tell whether it ran anyone, so now and then
	// ask the kernel.
	if y.yields++; y.yields%8 != 1 {
		y.yield(t)
		y.yielded = true
		return true
	}
	before := threadSwitches()
	y.yield(t)
	if y.yielded = threadSwitches() != before; !y.yielded {
		y.sharing = 0
	}
	return true
}

// breathe yields if it has been long. The kernel would leave a woken thread
// waiting until our time slice ends.
func (y *yielder) breathe(t time.Duration) {
	if y.last == 0 {
		y.last = t
	} else if t-y.last >= breathEvery {
		y.yield(t)
	}
}

func (y *yielder) yield(t time.Duration) {
	yieldThread()
	if y.last = now(); y.last-t > hogged {
		crowd.noteLost(y.last, y.last-t)
	}
}

// crowding is the verdict that there are more busy threads than processors. A
// thread that spins then waits out whole time slices, where one that sleeps is
// run as soon as it is woken.
type crowding struct {
	until atomic.Int64 // zero if not crowded

	mu    sync.Mutex
	debt  time.Duration // lost in yields, less half of the time between them
	as    time.Duration // when debt was right
	pause time.Duration
}

var crowd crowding

// noteLost records that a yield which ended at t lost d. Our own threads and
// the peer's take a slice now and then, so only steady loss is a crowd.
func (c *crowding) noteLost(t, d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t < c.as {
		return
	}
	if c.debt -= max(t-d-c.as, 0) / 2; c.debt <= 0 {
		c.debt, c.pause = 0, 0
	}
	c.debt, c.as = c.debt+min(d, crowdedDebt/3), t
	if c.debt < crowdedDebt {
		return
	}
	c.pause = min(max(4*c.pause, minCrowdedPause), maxCrowdedPause)
	c.debt, c.as = crowdedDebt, t+c.pause
	c.until.Store(int64(c.as))
}

func (c *crowding) at(t time.Duration) bool {
	until := c.until.Load()
	if until != 0 && int64(t) >= until {
		c.until.CompareAndSwap(until, 0)
		return false
	}
	return until != 0
}

func crowded() bool { return crowd.until.Load() != 0 && crowd.at(now()) }
