package main

import (
	"context"
	"errors"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// life returns the whole life of one short connection.
func life(ctx context.Context, j job.Job) bench.Op {
	l := load(j, bench.Window{})
	if j.Kind == job.Visits {
		return l.Visit(ctx, j.Count)
	}
	return l.Delivery(ctx, j.Count)
}

// lives makes one connection after another. It times each, since few long ones fit
// the window. A new process times its own, which leaves its start out.
func lives(ctx context.Context, j job.Job, w bench.Window, got job.Figures) (bench.Result, error) {
	w.Ready = nil // such a connection may never move
	if !j.Fresh {
		r, err := w.Latency(ctx, nil, life(ctx, j))
		got["ns/op"] = float64(r.Times.Mean())
		return r, err
	}
	j.Role = job.Child
	var times bench.Histogram
	r, err := w.Rate(ctx, func() error {
		p, err := bench.StartJob(ctx, j)
		if err != nil {
			return err
		}
		var took time.Duration
		if err := p.Receive(&took); err != nil {
			return err
		}
		times.Add(took)
		return p.Stop()
	})
	got["ns/op"] = float64(times.Quantile(0.5))
	return r, err
}

// crowd starts a process for each connection. All begin at the same moment, with no
// warm-up, so moving their streams counts.
func crowd(ctx context.Context, j job.Job, w bench.Window) (bench.Result, error) {
	j.Role = job.Child
	callers := make([]*bench.Peer, j.Conns)
	for i := range callers {
		p, err := bench.StartJob(ctx, j)
		if err != nil {
			return bench.Result{}, err
		}
		defer p.Kill()
		if err := p.Receive(new(any)); err != nil {
			return bench.Result{}, err
		}
		callers[i] = p
	}
	w.Opened()
	defer w.Closed()
	// Once some have begun, we would hardly get to tell the others.
	begin := time.Now().Add(time.Duration(j.Conns) * time.Millisecond)
	for _, p := range callers {
		if err := p.Send(begin); err != nil {
			return bench.Result{}, err
		}
	}
	r := bench.Result{Elapsed: j.Time}
	for _, p := range callers {
		var trips int64
		if err := p.Receive(&trips); err != nil {
			return r, err
		}
		r.Ops += trips
	}
	return r, nil
}

// child is a process of lives or of crowd.
func child(j job.Job, parent *bench.Parent) error {
	ctx := context.Background()
	if j.Fresh {
		op, start := life(ctx, j), time.Now()
		if err := op(); err != nil {
			return err
		}
		return parent.Send(time.Since(start))
	}
	e, err := bench.DialEcho(ctx, dialer(j), j.Size)
	if err != nil {
		return err
	}
	var begin time.Time
	if err := errors.Join(parent.Send(nil), parent.Receive(&begin)); err != nil {
		return err
	}
	time.Sleep(time.Until(begin))
	for trips, end := 0, begin.Add(j.Time); ; trips++ {
		if err := e.RoundTrip(); err != nil {
			return err
		}
		if time.Now().After(end) {
			return parent.SendAndWait(trips)
		}
	}
}
