package poller

import (
	"runtime"
	"sync/atomic"
	"time"
)

var epoch = time.Now()

// now is a monotonic clock that never reads zero.
func now() time.Duration { return time.Since(epoch) + 1 }

// procs caches GOMAXPROCS, which takes a runtime lock to read.
var procs atomic.Int32

func refreshProcs() { procs.Store(int32(runtime.GOMAXPROCS(0))) }

func refreshProcsIfUnknown() {
	if procs.Load() == 0 {
		refreshProcs()
	}
}

const (
	// yieldEvery is how long a wait goes on before it offers the processor to
	// another thread, which may be the very peer that it is waiting for.
	yieldEvery = 5 * time.Microsecond

	// A yield that takes longer than switched ran another thread. One that takes
	// longer than hogged lost a time slice to a busy stranger.
	switched = 900 * time.Nanosecond
	hogged   = 700 * time.Microsecond

	minCrowdedPause = 2 * time.Millisecond
	maxCrowdedPause = time.Second
)

// yielder calls sched_yield by need: at once while that is what lets the peer
// run, and otherwise rarely.
type yielder struct {
	sharing bool          // the last yield ran another thread
	next    time.Duration // into this wait, when to yield again
}

func (y *yielder) hit() { y.next = 0 }

func (y *yielder) due(waited time.Duration) bool {
	return y.sharing || waited >= max(y.next, yieldEvery)
}

func (y *yielder) yield(t, waited time.Duration) {
	yieldThread()
	end := now()
	y.sharing = end-t > switched
	y.next = waited + yieldEvery
	if end-t > hogged {
		noteCrowded(end)
	}
}

// crowd is the verdict that there are more busy threads than processors. A
// thread that spins then waits out whole time slices, where one that sleeps is
// run as soon as it is woken.
var crowd struct {
	until atomic.Int64 // zero if not crowded
	last  atomic.Int64 // when the last pause ended
	pause atomic.Int64
}

func noteCrowded(t time.Duration) {
	pause := minCrowdedPause
	if t-time.Duration(crowd.last.Load()) < 20*time.Millisecond {
		pause = min(max(4*time.Duration(crowd.pause.Load()), pause), maxCrowdedPause)
	}
	crowd.pause.Store(int64(pause))
	crowd.last.Store(int64(t + pause))
	crowd.until.Store(int64(t + pause))
}

func crowded() bool { return crowd.until.Load() != 0 && crowdedAt(now()) }

func crowdedAt(t time.Duration) bool {
	until := crowd.until.Load()
	if until != 0 && int64(t) >= until {
		crowd.until.CompareAndSwap(until, 0)
		return false
	}
	return until != 0
}
