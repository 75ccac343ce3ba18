//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/pprof"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

type role string

const (
	roleServer  role = "server"  // sends its endpoint, and serves until it is stopped
	roleClient  role = "client"  // sends its figures
	roleVisitor role = "visitor" // sends the time of its first dial, round trip and close
	roleCaller  role = "caller"  // is one of many client processes
	roleHog     role = "hog"     // keeps a core busy until it is stopped
)

// A job is what one child process does.
type job struct {
	Role      role
	Contender contender
	Workload  workload
	Time      time.Duration
	Server    endpoint // for a client
	Profile   string   // file for a CPU profile, or empty
}

// An endpoint says where a server is.
type endpoint struct {
	Addr     string
	SideAddr string // a TCP echo server in the same process
	PID      int
}

func (j job) do(parent *bench.Parent) (err error) {
	if j.Profile != "" {
		f, createErr := os.Create(j.Profile)
		if createErr != nil {
			return createErr
		}
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer func() {
			pprof.StopCPUProfile()
			err = errors.Join(err, f.Close())
		}()
		j.Profile = "" // not for our own children
	}

	ctx := context.Background()
	switch j.Role {
	case roleClient:
		got, err := runClient(ctx, j)
		if err != nil {
			return err
		}
		return parent.Send(got)
	case roleServer:
		at, err := startServer(j)
		if err != nil {
			return err
		}
		return parent.SendAndWait(at)
	case roleVisitor:
		return visitOnce(ctx, j, parent)
	case roleCaller:
		return callOnCue(ctx, j, parent)
	case roleHog:
		go compute()
		return parent.SendAndWait(nil)
	}
	return fmt.Errorf("unknown role %q", j.Role)
}

func compute() {
	for n := 0; ; n++ {
	}
}

// network is what the job passes to Listen and Dial.
func (j job) network() string {
	switch {
	case j.Contender == unixSock:
		return "unix"
	case j.Contender == shm && j.Workload.Ends == direct:
		return "shm"
	}
	return "tcp"
}

func (j job) listen() (net.Listener, error) {
	switch {
	case j.Contender == unixSock:
		return net.Listen("unix", fmt.Sprintf("@sdpnet-compare-%d", os.Getpid()))
	case j.Contender == shm && j.Workload.Ends != plainServer:
		return sdpnet.Listen(j.network(), "127.0.0.1:0")
	}
	return net.Listen("tcp", "127.0.0.1:0")
}

func plainDial(network, addr string) bench.Dial {
	var d net.Dialer
	return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, network, addr) }
}

func (j job) dialer() bench.Dial {
	network, addr := j.network(), j.Server.Addr
	if j.Contender != shm || j.Workload.Ends == plainClient {
		return plainDial(network, addr)
	}
	var d sdpnet.Dialer
	var dials atomic.Uint32
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := d.DialContext(ctx, network, addr)
		unasked := dials.Add(1)%64 != 1 // asking takes a question to the kernel, which is no part of a dial
		if err != nil || unasked || j.Workload.Ends == plainServer || sdpnet.TransportOf(conn) == sdpnet.SHM {
			return conn, err
		}
		// Its figures would be TCP's under the wrong name.
		defer conn.Close()
		return nil, fmt.Errorf("the connection did not use shared memory: %v", sdpnet.InfoOf(conn).PassedOver)
	}
}
