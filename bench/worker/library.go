//go:build !plain

package main

import (
	"context"
	"log"
	"net"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

func options(j job.Job) sdpnet.Options {
	switch j.ZeroCopy {
	case "read":
		return sdpnet.Options{ZeroCopy: sdpnet.ZeroCopyRead, ZeroCopyThreshold: 1}
	case "write":
		return sdpnet.Options{ZeroCopy: sdpnet.ZeroCopyWrite, ZeroCopyThreshold: 1}
	}
	return sdpnet.Options{}
}

func listen(j job.Job) (net.Listener, error) {
	return (&sdpnet.ListenConfig{Options: options(j)}).Listen(context.Background(), j.Network, j.Addrs[0])
}

func dialer(j job.Job) bench.Dial {
	d := &sdpnet.Dialer{Options: options(j)}
	return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, j.Network, j.Addrs[0]) }
}

// memory returns what makes the memory of j's messages, or nil for the heap.
func memory(j job.Job) func(size int) []byte {
	if !j.Buffers {
		return nil
	}
	return func(size int) []byte {
		b, err := sdpnet.NewBuffer(size)
		if err != nil {
			log.Fatal(err)
		}
		return b.Bytes()
	}
}
