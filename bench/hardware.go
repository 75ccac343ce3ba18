package main

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// measureLimit returns a time that no transport can beat. A round trip must take a
// cache line to the other core and back. A stream's reader must copy each message
// to its buffer, and no source is faster than one that stays in its own cache.
func measureLimit(c cell) (float64, error) {
	if c.job.Kind == job.PingPong {
		if ns := coreDistance(); ns > 0 {
			return ns, nil
		}
		return 0, errors.New("two cores did not run at once")
	}
	const copies = 64
	from, to, best := bench.Message(c.job.Size), make([]byte, c.job.Size), time.Duration(math.MaxInt64)
	for piece := 4 << 10; piece <= len(to); piece *= 2 {
		for range 16 {
			start := time.Now()
			for at := 0; at < copies*len(to); at += piece {
				copy(to[at%len(to):], from[:piece])
			}
			best = min(best, time.Since(start))
		}
	}
	return float64(best) / copies, nil
}

// firstCores returns the first two cores that we may use, or the only one.
var firstCores = sync.OnceValue(func() (cores []int) {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed) // a thread may always ask about itself
	for core := 0; len(cores) < min(allowed.Count(), 2); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores
})

// coreDistance returns the nanoseconds that a cache line takes from the first core
// to the second and back, or zero if they did not run at once. A hypervisor changes
// that whenever it moves them. The figure is that of the best of several batches,
// since a preemption can only add to it.
func coreDistance() float64 {
	const batches, trips = 16, 200
	var (
		line = new(struct {
			ball atomic.Int64
			_    [120]byte
		})
		players  sync.WaitGroup
		best     [2]time.Duration
		deadline = time.Now().Add(20 * time.Millisecond)
	)
	for i, core := range firstCores() {
		players.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			var allowed, one unix.CPUSet
			one.Set(core)
			if unix.SchedGetaffinity(0, &allowed) != nil || unix.SchedSetaffinity(0, &one) != nil {
				return
			}
			defer func() { _ = unix.SchedSetaffinity(0, &allowed) }() // it had these cores before
			least := time.Duration(math.MaxInt64)
			for n := int64(i); n < 2*batches*trips; {
				start := time.Now()
				for range trips {
					for spins := 1; line.ball.Load() != n; spins++ {
						if spins%(1<<16) == 0 && time.Now().After(deadline) {
							return
						}
					}
					line.ball.Store(n + 1)
					n += 2
				}
				least = min(least, time.Since(start))
			}
			best[i] = least
		})
	}
	players.Wait()
	return float64(best[0] / trips)
}
