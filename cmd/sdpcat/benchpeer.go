package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// What a client of sdpcat bench -l can take. With bench.MaxSize that is 64 MiB
// of buffers in all.
const (
	benchMaxConns       = 64
	benchRequestTimeout = 10 * time.Second
	benchLifetime       = time.Minute
)

// tryTimeout bounds a first attempt on a transport: a host without RDMA leaves
// one unanswered for over a minute.
const tryTimeout = 3 * time.Second

// A route is one way to a benchmark server.
type route struct {
	Name    string // shm, rdma, tcp or unix
	Address string
	Failure string // why the server does not listen there, if it does not
}

// plain says that the route is a baseline, which package net serves.
func (r route) plain() bool { return r.Name == "tcp" || r.Name == "unix" }

func (r route) dial(ctx context.Context) (net.Conn, error) {
	if r.plain() {
		return new(net.Dialer).DialContext(ctx, r.Name, r.Address)
	}
	return new(sdpnet.Dialer).DialContext(ctx, r.Name, r.Address)
}

func (r route) listen() (net.Listener, error) {
	if r.plain() {
		return net.Listen(r.Name, r.Address)
	}
	return sdpnet.Listen(r.Name, r.Address)
}

// try makes one round trip.
func (r route) try(timeout time.Duration) error {
	if r.Failure != "" {
		return diagnosis{cause: r.Failure}
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	e, err := bench.DialEcho(ctx, r.dial, smallMessage)
	if err == nil {
		e.Close()
	}
	return err
}

func serveBench(address string) error {
	l, err := sdpnet.Listen("tcp", address)
	if err != nil {
		return err
	}
	logf("listening on %v", l.Addr())
	// One line a second at most, so that clients cannot fill a log.
	allowed := time.Tick(time.Second)
	s := bench.Server{
		MaxConns: benchMaxConns, RequestTimeout: benchRequestTimeout, Lifetime: benchLifetime,
		Failed: func(client net.Addr, err error) {
			select {
			case <-allowed:
				logf("%v: %v", client, err)
			default:
			}
		},
	}
	s.Serve(l)
	return nil
}

// runBenchPeer is the second process of a local benchmark. It sends its routes,
// and serves them until the first process ends.
func runBenchPeer(_ struct{}, parent *bench.Parent) error {
	rdma := route{Name: "rdma"}
	if ip, err := firstRDMAAddr(); err != nil {
		rdma.Failure = diagnose(err).String()
	} else {
		rdma.Address = net.JoinHostPort(ip.String(), "0")
	}
	socket := fmt.Sprintf("sdpcat-bench-%d", os.Getpid())
	if runtime.GOOS == "linux" {
		socket = "@" + socket
	} else {
		socket = filepath.Join(os.TempDir(), socket)
	}
	routes := []route{{Name: "shm", Address: "127.0.0.1:0"}, rdma, {Name: "unix", Address: socket}, {Name: "tcp", Address: "127.0.0.1:0"}}

	s := bench.Server{MaxConns: 2 * maxParallel}
	for i, r := range routes {
		if r.Failure != "" {
			continue
		}
		l, err := r.listen()
		if err != nil {
			routes[i].Failure = diagnose(err).String()
			continue
		}
		defer l.Close()
		routes[i].Address = l.Addr().String()
		go s.Serve(l)
	}
	return parent.SendAndWait(routes)
}
