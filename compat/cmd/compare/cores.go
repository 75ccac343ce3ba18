//go:build linux

package main

import (
	"errors"
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// firstCores returns the first two cores that we may use, or the only one.
func firstCores() ([]int, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	var cores []int
	for core := 0; len(cores) < min(allowed.Count(), 2); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores, nil
}

// onCore runs f on a thread that is bound to core. A process that f starts is
// bound to it too.
func onCore(core int, f func()) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, one unix.CPUSet
	one.Set(core)
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return os.NewSyscallError("sched_setaffinity", err)
	}
	f()
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinity(0, &allowed))
}

// coreDistance returns the nanoseconds that a cache line takes from the first
// core to the second and back, or zero with one core. A hypervisor changes that
// whenever it moves them. The figure is that of the best of several short
// batches, since a preemption can only add to it.
func coreDistance() (float64, error) {
	cores, err := firstCores()
	if err != nil || len(cores) < 2 || runtime.GOMAXPROCS(0) < 2 {
		return 0, err
	}
	const batches, trips = 16, 200
	var (
		line = new(struct {
			ball atomic.Int64
			_    [120]byte
		})
		returnErr = make(chan error)
		best      = time.Duration(math.MaxInt64)
		deadline  = time.Now().Add(50 * time.Millisecond)
	)
	// await gives up on a machine too busy to run both threads at once.
	await := func(n int64) bool {
		for spins := 1; line.ball.Load() != n; spins++ {
			if spins%(1<<16) == 0 && time.Now().After(deadline) {
				return false
			}
		}
		return true
	}
	go func() {
		returnErr <- onCore(cores[1], func() {
			for n := int64(1); n < 2*batches*trips && await(n); n += 2 {
				line.ball.Store(n + 1)
			}
		})
	}()
	err = onCore(cores[0], func() {
		for n := int64(0); n < 2*batches*trips; {
			start := time.Now()
			for range trips {
				line.ball.Store(n + 1)
				if n += 2; !await(n) {
					return
				}
			}
			best = min(best, time.Since(start))
		}
	})
	if err := errors.Join(err, <-returnErr); err != nil || best > time.Millisecond {
		return 0, err
	}
	return float64(best / trips), nil
}
