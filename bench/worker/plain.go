//go:build plain

package main

import (
	"context"
	"net"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

func listen(j job.Job) (net.Listener, error) { return net.Listen(j.Network, j.Addrs[0]) }

func dialer(j job.Job) bench.Dial {
	var d net.Dialer
	return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, j.Network, j.Addrs[0]) }
}

func memory(job.Job) func(size int) []byte { return nil }
