package bench

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// An Op is one operation of a workload, such as a round trip.
type Op func() error

// warmUp is how long a workload runs before a measurement of length d begins.
func warmUp(d time.Duration) time.Duration { return min(d/4, 250*time.Millisecond) }

// Rate runs each op in a loop on a goroutine of its own, and returns how many
// operations a second ended during about d, after a warm-up. The time is
// stretched if need be until one has ended. Rate waits for the operations in
// progress, so the caller must make them fail when ctx ends.
func Rate(ctx context.Context, d time.Duration, ops ...Op) (float64, error) {
	const (
		warming = iota
		counting
		stopped
	)
	var (
		phase   atomic.Int32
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
	sleep(ctx, warmUp(d))
	start := time.Now()
	phase.Store(counting)
	sleep(ctx, d)
	select {
	case <-counted:
	case <-ctx.Done():
	}
	phase.Store(stopped)
	elapsed := time.Since(start)
	workers.Wait()
	if err := context.Cause(ctx); err != nil {
		return 0, err
	}
	return float64(total.Load()) / elapsed.Seconds(), nil
}

// Latency runs op back to back for d, after a warm-up, and returns how long
// the calls took. Each figure includes one read of the clock.
func Latency(d time.Duration, op Op) (*Histogram, error) {
	h := new(Histogram)
	start, warm := time.Now(), warmUp(d)
	for before := time.Duration(0); before < warm+d || h.Count() == 0; {
		if err := op(); err != nil {
			return nil, err
		}
		now := time.Since(start)
		if before >= warm {
			h.Add(now - before)
		}
		before = now
	}
	return h, nil
}

// Paced runs op once in each interval for d, and returns how long the calls
// took. Intervals that pass during a call are skipped.
func Paced(d, interval time.Duration, op Op) (*Histogram, error) {
	h := new(Histogram)
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for start := time.Now(); time.Since(start) < d || h.Count() == 0; {
		<-tick.C
		before := time.Since(start)
		if err := op(); err != nil {
			return nil, err
		}
		h.Add(time.Since(start) - before)
	}
	return h, nil
}

// Lateness sleeps for interval again and again during d, and returns by how
// much the sleeps ran over.
func Lateness(d, interval time.Duration) *Histogram {
	h := new(Histogram)
	for start := time.Now(); time.Since(start) < d || h.Count() == 0; {
		before := time.Now()
		time.Sleep(interval)
		h.Add(time.Since(before) - interval)
	}
	return h
}

// Median returns the median of values, which must not be empty.
func Median(values []float64) float64 {
	s := slices.Sorted(slices.Values(values))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}

// MedianRatio returns the median of a[i]/b[i]. Pairing the figures of one round
// cancels what the machine's state did to both.
func MedianRatio(a, b []float64) (float64, error) {
	if len(a) == 0 || len(a) != len(b) || slices.Min(b) <= 0 {
		return 0, errors.New("no pairs of positive figures to compare")
	}
	ratios := make([]float64, len(a))
	for i := range a {
		ratios[i] = a[i] / b[i]
	}
	return Median(ratios), nil
}

func sleep(ctx context.Context, d time.Duration) {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
	case <-ctx.Done():
	}
}
