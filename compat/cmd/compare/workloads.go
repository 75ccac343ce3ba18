//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// startServer serves j's workload for the rest of the process's life.
func startServer(j job) (endpoint, error) {
	at := endpoint{PID: os.Getpid()}
	if j.Contender == hardware {
		return at, startHardwareServer(j.Workload)
	}
	l, err := j.listen()
	if err != nil {
		return at, err
	}
	at.Addr = l.Addr().String()
	go serve(l, j.Workload)
	if j.Workload.Kind == beside {
		side, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return at, err
		}
		at.SideAddr = side.Addr().String()
		go serve(side, j.Workload)
	}
	for range j.Workload.Computing {
		go compute()
	}
	return at, nil
}

func serve(l net.Listener, w workload) {
	s := &bench.Server{Failed: func(_ net.Addr, err error) { fmt.Fprintln(os.Stderr, err) }}
	switch w.Kind {
	case httpGet:
		serveHTTP(l, w.Size)
	case grpcCall:
		serveGRPC(l)
	case stalled, stallToIdle:
		serveStalls(l)
	case groupCommit:
		s.ReadSize = 1 << 20
		s.Work = func(int) { bench.Compute(500*time.Microsecond + rand.N(500*time.Microsecond)) }
		s.Serve(l)
	case slowReader:
		s.ReadSize = 32 << 10
		s.Work = func(n int) { bench.Compute(100 * time.Microsecond * time.Duration(n) / (32 << 10)) }
		s.Serve(l)
	default:
		s.Serve(l)
	}
}

func runClient(ctx context.Context, j job) (figures, error) {
	w, dial := j.Workload, j.dialer()
	switch {
	case j.Contender == hardware:
		r, err := hardwareRate(ctx, w, bench.Window{Length: j.Time})
		return rateFigures(r.PerSecond(), w.Size), err
	case j.Contender == none:
		l := newPipeListener()
		go serve(l, w)
		dial, j.Server.PID = l.dial, os.Getpid()
	case w.Kind == firstDial:
		return firstDialFigures(ctx, j)
	case w.Kind == processes:
		return processFigures(ctx, j)
	case w.Kind == stalled, w.Kind == stallToIdle:
		return stallFigures(ctx, j)
	}

	var (
		conns  tracker
		oneWay = w.Kind == stream || w.Kind == groupCommit || w.Kind == slowReader
		bytes  traffic
		cpu    = cpuMeter{serverPID: j.Server.PID}
		got    = figures{}
		r      bench.Result
		err    error
	)
	l := bench.Load{Dial: conns.track(dial), Conns: w.Conns, Size: w.Size, Window: bench.Window{
		Length: j.Time,
		Ready:  func() bool { return conns.settled(oneWay) },
		Opened: func() { bytes = conns.traffic(); cpu.lap() },
		Closed: func() { cpu.lap(); bytes = conns.traffic().minus(bytes) },
	}}
	switch w.Kind {
	case pingPong:
		r, err = l.PingPong(ctx)
	case stream, groupCommit, slowReader:
		r, err = l.Upload(ctx)
	case churn:
		l.Dial = dial
		r, err = l.Churn(ctx)
	case dialOnly:
		r, err = dialTimes(ctx, l.Window, dial, w.Interval)
	case httpGet:
		r, err = httpRate(ctx, l)
	case grpcCall:
		r, err = grpcRate(ctx, l)
	case paced:
		r, err = l.RoundTrips(ctx, bench.Every(w.Interval))
	case random:
		r, err = l.RoundTrips(ctx, bench.AtRandom(w.Interval*time.Duration(w.Conns)))
	case beside:
		r, err = besideTimes(ctx, l, j.Server.SideAddr, got)
	default:
		err = fmt.Errorf("unknown workload %q", w.Kind)
	}
	if err := errors.Join(err, cpu.err); err != nil {
		return nil, err
	}

	for f, v := range rateFigures(r.PerSecond(), w.Size) {
		got[f] = v
	}
	if r.Times != nil {
		got[medianTime], got[p99Time] = float64(r.Times.Quantile(0.5)), float64(r.Times.Quantile(0.99))
	}
	// With a pace this includes the client's timers, which every contender has.
	got[cpuTime] = float64(cpu.client+cpu.server) / float64(r.Ops)
	got[clientCores] = float64(cpu.client) / float64(r.Elapsed)
	bytes.report(got)
	return got, nil
}

// A cpuMeter holds, after two laps, the CPU time that passed between them.
type cpuMeter struct {
	serverPID      int
	client, server time.Duration
	err            error
}

func (m *cpuMeter) lap() {
	client, clientErr := bench.CPUTime(os.Getpid())
	server, serverErr := bench.CPUTime(m.serverPID)
	m.client, m.server, m.err = client-m.client, server-m.server, errors.Join(m.err, clientErr, serverErr)
}

// dialTimes times Dial alone.
func dialTimes(ctx context.Context, w bench.Window, dial bench.Dial, interval time.Duration) (bench.Result, error) {
	var conns []net.Conn
	defer func() {
		for _, c := range conns {
			c.Close()
		}
	}()
	return w.Latency(ctx, bench.Every(interval), func() error {
		c, err := dial(ctx)
		if err == nil {
			conns = append(conns, c)
		}
		return err
	})
}

// besideTimes keeps a ping-pong going flat out, and measures how the rest of
// the program fares: first a timer, whose figures it adds to got, then a TCP
// connection between the same two processes. They take turns because each would
// wake the scheduler for the other.
func besideTimes(ctx context.Context, busy bench.Load, sideAddr string, got figures) (trips bench.Result, err error) {
	side := bench.Load{Dial: plainDial("tcp", sideAddr), Conns: 1, Size: busy.Size, Window: bench.Window{Length: busy.Length}}
	opened := busy.Opened
	busy.Length, busy.Opened = time.Millisecond, func() {
		opened()
		late := bench.Lateness(side.Length, time.Millisecond)
		got[timerMedian], got[timerP99] = float64(late.Quantile(0.5)), float64(late.Quantile(0.99))
		trips, err = side.RoundTrips(ctx, bench.Every(time.Millisecond))
	}
	_, busyErr := busy.PingPong(ctx)
	return trips, errors.Join(err, busyErr)
}
