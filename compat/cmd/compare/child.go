//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime/pprof"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// jobVar holds a job as JSON, and makes this program do it.
const jobVar = "SDPNET_COMPARE_JOB"

type role string

const (
	roleServer role = "server" // prints its endpoint, and serves until its input ends
	roleClient role = "client" // prints its figures
	roleHog    role = "hog"    // keeps a core busy until its input ends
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

func runChild(encoded string) (err error) {
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		return fmt.Errorf("%s: %w", jobVar, err)
	}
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
	}

	var reply any
	switch j.Role {
	case roleClient:
		reply, err = runClient(context.Background(), j)
	case roleServer:
		reply, err = startServer(j)
	case roleHog:
		go func() {
			for n := 0; ; n++ {
			}
		}()
	default:
		err = fmt.Errorf("unknown role %q", j.Role)
	}
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(reply); err != nil {
		return err
	}
	if j.Role != roleClient {
		_, err = io.Copy(io.Discard, os.Stdin)
	}
	return err
}

func (c contender) listen() (net.Listener, error) {
	switch c {
	case shm:
		return sdpnet.Listen("tcp", "127.0.0.1:0")
	case unixSock:
		return net.Listen("unix", fmt.Sprintf("@sdpnet-compare-%d", os.Getpid()))
	}
	return net.Listen("tcp", "127.0.0.1:0")
}

func (c contender) dialer(addr string) bench.Dial {
	if c != shm {
		var d net.Dialer
		return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, string(c), addr) }
	}
	var d sdpnet.Dialer
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := d.DialContext(ctx, "tcp", addr)
		if err != nil || sdpnet.TransportOf(conn) == sdpnet.SHM {
			return conn, err
		}
		// Its figures would be TCP's under the wrong name.
		defer conn.Close()
		return nil, fmt.Errorf("the connection did not use shared memory: %v", sdpnet.InfoOf(conn).PassedOver)
	}
}
