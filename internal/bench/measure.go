package bench

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// An Op is one operation of a workload, such as a round trip.
type Op func() error

// A Window is the measured part of a workload, which follows a warm-up.
type Window struct {
	// Length is stretched if need be until one operation has ended.
	Length time.Duration

	// Ready, if set, is asked now and then, and the warm-up goes on until it
	// returns true.
	Ready func() bool

	// Opened and Closed, if set, are called just before and just after the
	// measured part, while the workload's connections are open.
	Opened, Closed func()
}

// A Result says what happened during a [Window].
type Result struct {
	Ops     int64
	Elapsed time.Duration

	// Times holds how long each operation took, with one read of the clock. It
	// is nil for the workloads that only count.
	Times *Histogram
}

// PerSecond returns the rate of the operations.
func (r Result) PerSecond() float64 { return float64(r.Ops) / r.Elapsed.Seconds() }

// warmUp waits while a workload runs.
func (w Window) warmUp(ctx context.Context) {
	sleep(ctx, min(w.Length/4, 250*time.Millisecond))
	for w.Ready != nil && ctx.Err() == nil && !w.Ready() {
		sleep(ctx, 10*time.Millisecond)
	}
}

func call(hook func()) {
	if hook != nil {
		hook()
	}
}

// Rate runs each op in a loop on a goroutine of its own, and counts the
// operations that end in the window. It waits for those in progress, so the
// caller must make them fail when ctx ends.
func (w Window) Rate(ctx context.Context, ops ...Op) (Result, error) {
	return w.run(ctx, new(atomic.Int32), ops)
}

// The phases of a workload.
const (
	warming = iota
	counting
	stopped
)

func (w Window) run(ctx context.Context, phase *atomic.Int32, ops []Op) (Result, error) {
	var (
		total   atomic.Int64
		workers sync.WaitGroup
		once    sync.Once
		counted = make(chan struct{})
	)
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	for _, op := range ops {
		workers.Go(func() {
			var n int64
			defer func() { total.Add(n) }()
			for {
				if err := op(); err != nil {
					fail(err)
					return
				}
				switch phase.Load() {
				case counting:
					if n++; n == 1 {
						once.Do(func() { close(counted) })
					}
				case stopped:
					return
				}
			}
		})
	}
	w.warmUp(ctx)
	call(w.Opened)
	start := time.Now()
	phase.Store(counting)
	sleep(ctx, w.Length)
	select {
	case <-counted:
	case <-ctx.Done():
	}
	phase.Store(stopped)
	elapsed := time.Since(start)
	workers.Wait()
	call(w.Closed)
	return Result{Ops: total.Load(), Elapsed: elapsed}, context.Cause(ctx)
}

// A Pace returns the time from when one operation was due until the next is.
type Pace func() time.Duration

// Every is a steady pace.
func Every(interval time.Duration) Pace { return func() time.Duration { return interval } }

// AtRandom is the pace of independent arrivals with a mean interval.
func AtRandom(mean time.Duration) Pace {
	return func() time.Duration { return time.Duration(rand.ExpFloat64() * float64(mean)) }
}

// maxBacklog is how far a paced loop may fall behind before it drops its turns.
// Go's timers can be a millisecond late, and catching up on that keeps the rate.
const maxBacklog = 5 * time.Millisecond

// Latency is [Window.Rate], and also times each operation from its start. Each
// loop keeps to pace, or runs flat out if that is nil.
func (w Window) Latency(ctx context.Context, pace Pace, ops ...Op) (Result, error) {
	var (
		phase atomic.Int32
		epoch = time.Now()
		times = make([]Histogram, len(ops))
		timed = make([]Op, len(ops))
	)
	for i, op := range ops {
		var due, now time.Duration
		timed[i] = func() error {
			if pace != nil {
				due = max(due, now-maxBacklog) + pace()
				time.Sleep(due - now)
				now = time.Since(epoch)
			}
			before := now
			err := op()
			now = time.Since(epoch)
			if phase.Load() != warming {
				times[i].Add(now - before)
			}
			return err
		}
	}
	r, err := w.run(ctx, &phase, timed)
	r.Times = new(Histogram)
	for i := range times {
		r.Times.merge(&times[i])
	}
	return r, err
}

func sleep(ctx context.Context, d time.Duration) {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
	case <-ctx.Done():
	}
}
