//go:build linux

package main

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// firstDialFigures starts one visitor after another.
func firstDialFigures(ctx context.Context, j job) (figures, error) {
	j.Role = roleVisitor
	var times []float64
	for start := time.Now(); len(times) == 0 || time.Since(start) < j.Time; {
		p, err := bench.StartJob(ctx, j)
		if err != nil {
			return nil, err
		}
		var took time.Duration
		if err := p.Receive(&took); err != nil {
			return nil, err
		}
		if err := p.Stop(); err != nil {
			return nil, err
		}
		times = append(times, float64(took))
	}
	return figures{medianTime: bench.Median(times)}, nil
}

func visitOnce(ctx context.Context, j job, parent *bench.Parent) error {
	visit := bench.Load{Dial: j.dialer(), Size: j.Workload.Size}.Visit(ctx)
	start := time.Now()
	if err := visit(); err != nil {
		return err
	}
	return parent.Send(time.Since(start))
}

// A tally is what one caller did.
type tally struct {
	Trips int
	Bytes traffic
}

// processFigures starts the callers, which each make one connection. Then all
// begin at the same moment, with no warm-up, so moving their streams counts.
func processFigures(ctx context.Context, j job) (figures, error) {
	j.Role = roleCaller
	callers := make([]*bench.Peer, j.Workload.Conns)
	for i := range callers {
		cmd, err := bench.Command(j)
		if err != nil {
			return nil, err
		}
		cmd.Stderr = os.Stderr
		if callers[i], err = bench.Start(ctx, cmd); err != nil {
			return nil, err
		}
		defer callers[i].Kill()
	}
	for _, p := range callers {
		if err := p.Receive(new(any)); err != nil {
			return nil, err
		}
	}
	// Once some have begun, we would hardly get to tell the others. So a rehearsal
	// shows how long it takes to tell them all, and they get three times that.
	start := time.Now()
	for _, p := range callers {
		if err := p.Send(nil); err != nil {
			return nil, err
		}
	}
	begin := time.Now().Add(50*time.Millisecond + 3*time.Since(start))
	for _, p := range callers {
		if err := p.Send(begin); err != nil {
			return nil, err
		}
	}
	var sum tally
	for _, p := range callers {
		var t tally
		if err := p.Receive(&t); err != nil {
			return nil, err
		}
		sum = tally{sum.Trips + t.Trips, sum.Bytes.plus(t.Bytes)}
	}
	if sum.Trips == 0 {
		return nil, errors.New("no round trip ended in the time")
	}
	got := figures{rate: float64(sum.Trips) / j.Time.Seconds()}
	sum.Bytes.report(got)
	return got, nil
}

func callOnCue(ctx context.Context, j job, parent *bench.Parent) error {
	var conns tracker
	e, err := bench.DialEcho(ctx, conns.track(j.dialer()), j.Workload.Size)
	if err != nil {
		return err
	}
	defer e.Close()
	var begin time.Time
	if err := errors.Join(parent.Send(nil), parent.Receive(new(any)), parent.Receive(&begin)); err != nil {
		return err
	}
	time.Sleep(time.Until(begin))
	for trips, end := 0, begin.Add(j.Time); ; trips++ {
		if err := e.RoundTrip(); err != nil {
			return err
		}
		if time.Now().After(end) {
			return parent.SendAndWait(tally{trips, conns.traffic()})
		}
	}
}
