//go:build linux

package fault

import (
	"context"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// rate returns the operations a second of a workload, once its stream has moved.
func rate(workload, address string) (float64, error) {
	var dialed atomic.Pointer[net.Conn]
	load := bench.Load{Conns: 1, Size: 64, Dial: func(ctx context.Context) (net.Conn, error) {
		c, err := testnet.DialContext(ctx, testnet.Auto, address)
		dialed.Store(&c)
		return c, err
	}}
	load.Length = 200 * time.Millisecond
	load.Ready = func() bool { return sdpnet.InfoOf(*dialed.Load()).Sending == sdpnet.SHM }
	run := load.PingPong
	if workload == "bulk" {
		load.Size = 64 << 10
		run = load.Upload
	}
	result, err := run(context.Background())
	return result.PerSecond(), err
}

// BenchmarkBridge sets two containers on a bridge beside two in one network
// namespace. They take turns, and a ratio is the median over the rounds.
func BenchmarkBridge(b *testing.B) {
	n := newNode(b, sharedDirectory(b))
	there := n.pod(1, 3)
	server, clients := there.start(stranger), []remote{there.start(stranger), n.pod(1, 2).start(stranger)}
	address := server.do("listen", testnet.Auto, there.ip+":0")
	server.do("serve-workloads")
	for b.Loop() {
		for _, workload := range []string{"round-trips", "bulk"} {
			var rates [2][]float64
			for round := range 25 {
				for turn := range clients {
					i := (round + turn) % 2
					rate, err := strconv.ParseFloat(clients[i].do("rate", workload, address), 64)
					require.NoError(b, err)
					rates[i] = append(rates[i], rate)
				}
			}
			ratio, err := bench.MedianRatio(rates[1], rates[0])
			require.NoError(b, err)
			b.ReportMetric(bench.Median(rates[1]), workload+"/s")
			b.ReportMetric(ratio, workload+"-ratio")
		}
	}
	b.ReportMetric(0, "ns/op")
}
