//go:build linux

package main

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// movePatience is how long a warm-up waits for streams to move to shared memory.
const movePatience = 3 * time.Second

// traffic counts the bytes of some connections, in both directions.
type traffic struct{ Shared, All uint64 }

func (t traffic) plus(u traffic) traffic  { return traffic{t.Shared + u.Shared, t.All + u.All} }
func (t traffic) minus(u traffic) traffic { return traffic{t.Shared - u.Shared, t.All - u.All} }

// report adds the share that took shared memory, if the library saw any bytes.
func (t traffic) report(to figures) {
	if t.All > 0 {
		to[sharedShare] = float64(t.Shared) / float64(t.All)
	}
}

func trafficOf(c net.Conn) traffic {
	paths := sdpnet.InfoOf(c).Paths
	shared := paths.SHM.Sent + paths.SHM.Received
	return traffic{shared, shared + paths.TCP.Sent + paths.TCP.Received + paths.RDMA.Sent + paths.RDMA.Received}
}

func hasMoved(c net.Conn, oneWay bool) bool {
	info := sdpnet.InfoOf(c)
	return info.Sending == sdpnet.SHM && (oneWay || info.Receiving == sdpnet.SHM)
}

// A tracker keeps the connections of a measurement, to see which path their
// bytes take.
type tracker struct {
	mu       sync.Mutex // guards the fields
	conns    []net.Conn
	deadline time.Time // of the wait for them to move
}

func (t *tracker) track(dial bench.Dial) bench.Dial {
	return func(ctx context.Context) (net.Conn, error) {
		c, err := dial(ctx)
		if err == nil && sdpnet.TransportOf(c) == sdpnet.SHM {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.conns, t.deadline = append(t.conns, c), time.Now().Add(movePatience)
		}
		return c, err
	}
}

// settled reports whether every stream has moved, or has had its time to.
func (t *tracker) settled(oneWay bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Now().After(t.deadline) || !slices.ContainsFunc(t.conns, func(c net.Conn) bool { return !hasMoved(c, oneWay) })
}

func (t *tracker) traffic() (sum traffic) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.conns {
		sum = sum.plus(trafficOf(c))
	}
	return sum
}
