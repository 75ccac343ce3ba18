package poller

import (
	"runtime"
	"sync/atomic"
	"time"
)

// procs caches GOMAXPROCS, which takes a runtime lock to read.
var procs atomic.Int32

func refreshProcs() {
	if n := int32(runtime.GOMAXPROCS(0)); n != procs.Load() {
		procs.Store(n)
	}
}

// watchEvery is the longest that spinning leaves the network unwatched.
const watchEvery = 4 * time.Millisecond

// watchedAt is when we last made sure that a thread is watching the network and
// the timers, or zero if a thread has since left that post to run us.
var watchedAt atomic.Int64

// noteUnwatched records that the netpoller's thread has come to run the caller.
func noteUnwatched() {
	if watchedAt.Load() != 0 {
		watchedAt.Store(0)
	}
}

// serveRuntime lets the rest of the program run. A goroutine whose spins all
// succeed would otherwise never enter Go's scheduler.
func serveRuntime(t time.Duration) {
	if procs.Load() == 1 {
		netTurn.takeIfDue(t, 0)
	} else if t-time.Duration(watchedAt.Load()) >= watchEvery {
		// Go does not replace a thread that wakes from the netpoller with work
		// to do, until 10 ms later or until a goroutine is started.
		watchedAt.Store(int64(t))
		go refreshProcs()
	}
}
