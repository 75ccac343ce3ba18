package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/test/rxe/internal/pair"
)

// A workload runs between two new processes, through the public API.
type workload struct {
	Name    string
	Size    int
	Echo    bool
	NoDelay bool

	// Anchored uses "tcp" in place of "rdma", which adds the cost of keeping bytes
	// until they are acknowledged.
	Anchored bool
}

var (
	pingPong  = workload{Name: "64 B ping-pong", Size: 64, Echo: true, NoDelay: true}
	bulk      = workload{Name: "64 KiB writes", Size: 64 << 10, NoDelay: true}
	trickle   = workload{Name: "64 B writes", Size: 64, NoDelay: true}
	coalesced = workload{Name: "64 B writes, coalesced", Size: 64}

	workloads = []workload{pingPong, bulk, trickle, coalesced}
)

func (w workload) anchored() workload {
	w.Anchored = true
	return w
}

func (w workload) network() (string, sdpnet.Options) {
	if w.Anchored { // on one host, it would choose shared memory
		return "tcp", sdpnet.Options{Transports: []sdpnet.Transport{sdpnet.RDMA, sdpnet.TCP}, HandshakeTimeout: pair.Patience}
	}
	return "rdma", sdpnet.Options{}
}

// A job is one end of a workload. The dialer starts the listener.
type job struct {
	Workload workload
	Listen   bool
	Host     string
	Time     time.Duration
	Traced   bool
}

// A report says how many Writes the dialer made, and what each end did for them.
type report struct {
	bench.Result
	Dialer, Listener work
}

func (w workload) measure() (float64, error) {
	r, err := w.run(false)
	switch {
	case w.Echo:
		return 1e6 / r.PerSecond(), err
	case w.Size == bulk.Size:
		return r.PerSecond() * float64(w.Size) / 1e6, err
	}
	return r.PerSecond(), err
}

func (w workload) run(traced bool) (r report, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), pair.Patience)
	defer cancel()
	dialer, err := bench.StartJob(ctx, job{Workload: w, Host: *host, Time: *span, Traced: traced})
	if err != nil {
		return r, err
	}
	if err := dialer.Receive(&r); err != nil {
		return r, err
	}
	return r, dialer.Stop()
}

func (j job) do(parent *bench.Parent) error {
	if j.Listen {
		return j.serve(parent)
	}
	return j.drive(parent)
}

// serve sends its address, and then its counts whenever it is asked.
func (j job) serve(parent *bench.Parent) error {
	network, options := j.Workload.network()
	l, err := (&sdpnet.ListenConfig{Options: options}).Listen(context.Background(), network, net.JoinHostPort(j.Host, "0"))
	if err != nil {
		return err
	}
	defer l.Close()
	go new(bench.Server).Serve(l)
	m := newMeter(j.Traced)
	for err = parent.Send(l.Addr().String()); err == nil; err = parent.Send(m.read()) {
		if err := parent.Receive(new(any)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return err
}

func (j job) drive(parent *bench.Parent) error {
	ctx := context.Background()
	j.Listen = true
	listener, err := bench.StartJob(ctx, j)
	if err != nil {
		return err
	}
	defer listener.Kill()
	var address string
	if err := listener.Receive(&address); err != nil {
		return err
	}

	var (
		m        = newMeter(j.Traced)
		r        report
		countErr error
		conn     atomic.Pointer[net.Conn]
	)
	listenersWork := func() (w work) {
		countErr = errors.Join(countErr, listener.Send(nil), listener.Receive(&w))
		return w
	}
	load := bench.Load{Conns: 1, Size: j.Workload.Size, Window: bench.Window{
		Length: j.Time,
		Ready:  func() bool { c := conn.Load(); return c != nil && sdpnet.InfoOf(*c).Sending == sdpnet.RDMA },
		Opened: func() { r.Listener, r.Dialer = listenersWork(), m.read() },
		Closed: func() { r.Dialer, r.Listener = m.read().minus(r.Dialer), listenersWork().minus(r.Listener) },
	}}
	load.Dial = func(ctx context.Context) (net.Conn, error) {
		network, options := j.Workload.network()
		c, err := (&sdpnet.Dialer{Options: options}).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		conn.Store(&c)
		return c, c.(sdpnet.Conn).SetNoDelay(j.Workload.NoDelay)
	}
	if j.Workload.Echo {
		r.Result, err = load.PingPong(ctx)
	} else {
		r.Result, err = load.Upload(ctx)
	}
	if err := errors.Join(err, countErr); err != nil {
		return err
	}
	if moves := sdpnet.InfoOf(*conn.Load()).Moves; j.Workload.Anchored && len(moves) != 1 {
		return fmt.Errorf("the stream did not stay on RDMA: %v", moves)
	}
	return parent.Send(r)
}
