//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// startServer serves j's workload for the rest of the process's life.
func startServer(j job) (endpoint, error) {
	at := endpoint{PID: os.Getpid()}
	if j.Contender == hardware {
		return at, startHardwareServer(j.Workload)
	}
	l, err := j.Contender.listen()
	if err != nil {
		return at, err
	}
	at.Addr = l.Addr().String()
	s := &bench.Server{Failed: func(_ net.Addr, err error) { fmt.Fprintln(os.Stderr, err) }}
	switch j.Workload.Kind {
	case httpGet:
		go serveHTTP(l, j.Workload.Size)
	case grpcCall:
		go serveGRPC(l)
	case beside:
		side, err := tcp.listen()
		if err != nil {
			return at, err
		}
		at.SideAddr = side.Addr().String()
		go s.Serve(side)
		go s.Serve(l)
	default:
		go s.Serve(l)
	}
	return at, nil
}

func runClient(ctx context.Context, j job) (figures, error) {
	var (
		w         = j.Workload
		dial      = j.Contender.dialer(j.Server.Addr)
		perSecond float64
		err       error
	)
	switch {
	case j.Contender == hardware:
		perSecond, err = hardwareRate(ctx, w, j.Time)
	case w.Kind == pingPong:
		perSecond, err = bench.PingPong(ctx, dial, w.Conns, w.Size, j.Time)
	case w.Kind == stream:
		perSecond, err = bench.Stream(ctx, dial, w.Size, j.Time)
	case w.Kind == churn:
		perSecond, err = bench.Churn(ctx, dial, w.Size, j.Time)
	case w.Kind == httpGet:
		perSecond, err = httpRate(ctx, dial, w, j.Time)
	case w.Kind == grpcCall:
		perSecond, err = grpcRate(ctx, dial, w, j.Time)
	case w.Kind == paced:
		return pacedFigures(ctx, dial, j)
	case w.Kind == beside:
		return besideFigures(ctx, dial, j)
	default:
		err = fmt.Errorf("unknown workload %q", w.Kind)
	}
	return rateFigures(perSecond, w.Size), err
}

// pacedFigures makes one round trip each millisecond. Its CPU time includes
// the client's timer, which is the same for every contender.
func pacedFigures(ctx context.Context, dial bench.Dial, j job) (figures, error) {
	e, err := bench.DialEcho(ctx, dial, j.Workload.Size)
	if err != nil {
		return nil, err
	}
	defer e.Close()
	if _, err := bench.Paced(j.Time/8, time.Millisecond, e.RoundTrip); err != nil {
		return nil, err
	}
	before, err := cpuUsed(os.Getpid(), j.Server.PID)
	if err != nil {
		return nil, err
	}
	h, err := bench.Paced(j.Time, time.Millisecond, e.RoundTrip)
	if err != nil {
		return nil, err
	}
	after, err := cpuUsed(os.Getpid(), j.Server.PID)
	return figures{
		medianTime: float64(h.Quantile(0.5)),
		p99Time:    float64(h.Quantile(0.99)),
		cpuTime:    float64(after-before) / float64(h.Count()),
	}, err
}

// cpuUsed returns the CPU time of the processes together. It reads their
// scheduler clocks, which do not count in ticks as /proc does.
func cpuUsed(pids ...int) (time.Duration, error) {
	var sum time.Duration
	for _, pid := range pids {
		var ts unix.Timespec
		clock := int32(^pid<<3 | 2) // as clock_getcpuclockid(3) makes it
		if err := unix.ClockGettime(clock, &ts); err != nil {
			return 0, fmt.Errorf("CPU clock of process %d: %w", pid, err)
		}
		sum += time.Duration(ts.Nano())
	}
	return sum, nil
}

// besideFigures keeps a ping-pong going flat out, and measures how the rest of
// the program fares: first a timer, then a TCP connection between the same two
// processes. They take turns because each would wake the scheduler for the
// other.
func besideFigures(ctx context.Context, dial bench.Dial, j job) (figures, error) {
	busy, err := bench.DialEcho(ctx, dial, j.Workload.Size)
	if err != nil {
		return nil, err
	}
	defer busy.Close()
	side, err := bench.DialEcho(ctx, tcp.dialer(j.Server.SideAddr), j.Workload.Size)
	if err != nil {
		return nil, err
	}
	defer side.Close()

	var (
		stop    atomic.Bool
		running sync.WaitGroup
		busyErr error
	)
	running.Go(func() {
		for busyErr == nil && !stop.Load() {
			busyErr = busy.RoundTrip()
		}
	})
	time.Sleep(j.Time / 8)
	late := bench.Lateness(j.Time, time.Millisecond)
	trips, err := bench.Paced(j.Time, time.Millisecond, side.RoundTrip)
	stop.Store(true)
	running.Wait()
	if err := errors.Join(err, busyErr); err != nil {
		return nil, err
	}
	return figures{
		timerMedian: float64(late.Quantile(0.5)),
		timerP99:    float64(late.Quantile(0.99)),
		medianTime:  float64(trips.Quantile(0.5)),
		p99Time:     float64(trips.Quantile(0.99)),
	}, nil
}
