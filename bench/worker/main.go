// Worker is either end of the harness's own workloads. It imports the library, or
// with the tag plain only package net, which is how go and sdpgo both build it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

func main() {
	bench.RunIfPeer(run)
	log.Fatal("scripts/bench starts this program")
}

func run(j job.Job, parent *bench.Parent) error {
	if j.Role == job.Child {
		return child(j, parent)
	}
	if j.Role == job.Client {
		return j.Measure(parent, func(w bench.Window, got job.Figures) (bench.Result, error) { return drive(j, w, got) })
	}

	l, err := listen(j)
	if err != nil {
		return err
	}
	go serve(l, j)
	if j.Kind == job.Beside {
		side, err := net.Listen("tcp", j.Addrs[1])
		if err != nil {
			return err
		}
		go serve(side, j)
	}
	for range j.Computing {
		go compute(24 * time.Hour)
	}
	return j.Answer(parent)
}

func serve(l net.Listener, j job.Job) {
	s := &bench.Server{MaxSize: j.Size, Memory: memory(j), Failed: func(_ net.Addr, err error) { log.Print(err) }}
	switch j.Kind {
	case job.HTTP:
		log.Fatal(serveHTTP(l, j.Size))
	case job.GRPC:
		log.Fatal(serveGRPC(l))
	case job.Commit:
		s.ReadSize = 1 << 20
		s.Work = func(int) { compute(500*time.Microsecond + rand.N(500*time.Microsecond)) }
	case job.SlowReader:
		s.ReadSize = 32 << 10
		s.Work = func(n int) { compute(100 * time.Microsecond * time.Duration(n) / (32 << 10)) }
	case job.Deliveries:
		s.ReadSize = j.Size // a larger buffer for each connection would cost more than a short one does
	}
	s.Serve(l)
}

// compute keeps a processor busy for d.
func compute(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
	}
}

func drive(j job.Job, w bench.Window, got job.Figures) (bench.Result, error) {
	ctx, l := context.Background(), load(j, w)
	switch j.Kind {
	case job.PingPong:
		return l.PingPong(ctx)
	case job.Paced:
		return l.RoundTrips(ctx, bench.Every(j.Interval))
	case job.Random:
		return l.RoundTrips(ctx, bench.AtRandom(j.Interval*time.Duration(j.Conns)))
	case job.Beside:
		return beside(ctx, l, j.Addrs[1], got)
	case job.Processes:
		return crowd(ctx, j, w)
	case job.Writes, job.Commit, job.SlowReader:
		return l.Upload(ctx)
	case job.Visits, job.Deliveries:
		return lives(ctx, j, w, got)
	case job.HTTP:
		return httpRate(ctx, l, j.Addrs[0])
	case job.GRPC:
		return grpcRate(ctx, l)
	}
	return bench.Result{}, fmt.Errorf("unknown workload %q", j.Kind)
}

func load(j job.Job, w bench.Window) bench.Load {
	return bench.Load{Dial: dialer(j), Conns: j.Conns, Size: j.Size, Window: w, Memory: memory(j)}
}

// beside keeps a ping-pong going flat out, and measures how the rest of the program
// fares: first a timer, and then a second connection. That one stays on TCP, because
// the harness leaves its port out of SDPNET_PORTS. They take turns, because each
// would wake the scheduler for the other.
func beside(ctx context.Context, busy bench.Load, address string, got job.Figures) (trips bench.Result, err error) {
	side := bench.Load{Conns: 1, Size: busy.Size, Window: bench.Window{Length: busy.Length / 2}}
	side.Dial = func(context.Context) (net.Conn, error) { return net.Dial("tcp", address) }
	opened := busy.Opened
	busy.Length, busy.Opened = time.Millisecond, func() {
		opened()
		var late bench.Histogram
		for start := time.Now(); time.Since(start) < side.Length; {
			before := time.Now()
			time.Sleep(time.Millisecond)
			late.Add(time.Since(before) - time.Millisecond)
		}
		got["timer-p99-ns"] = float64(late.Quantile(0.99))
		trips, err = side.RoundTrips(ctx, bench.Every(time.Millisecond))
	}
	_, busyErr := busy.PingPong(ctx)
	return trips, errors.Join(err, busyErr)
}
