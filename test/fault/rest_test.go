//go:build linux

package fault

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

const (
	// idleBudget is the memory that both ends of an idle connection may hold.
	idleBudget = 32 << 10
	// bulk is enough to go round a connection's rings.
	bulk = 600_001
)

// A crowd is two processes with many connections between them. The server has
// a goroutine blocked in Read on each.
type crowd struct {
	server, client remote
	size           int
	empty          [2]usage
}

func gather(t testing.TB, network string, size int) crowd {
	c := crowd{server: start(t), client: start(t), size: size}
	address := c.server.serve(network, testnet.AnyPort(t, network))
	c.empty = [2]usage{c.server.baseline(network, address), c.client.baseline(network, address)}
	c.client.hold(network, address, size)
	return c
}

// carry uses every connection, in steps that are short beside the watchdog.
func (c crowd) carry(n int) {
	for i := 0; i < c.size; i += 500 {
		c.client.do("carry-some", n, i, min(i+500, c.size))
	}
}

// each returns the memory of one connection, in both processes and between them.
func (c crowd) each() int64 {
	s, d := c.server.usage(), c.client.usage()
	return (s.Private - c.empty[0].Private + d.Private - c.empty[1].Private + max(s.Shared, d.Shared)) / int64(c.size)
}

func (c crowd) fitsBudget(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, func() error {
		each := c.each()
		if each > idleBudget {
			time.Sleep(500 * time.Millisecond) // measuring is costly
			return fmt.Errorf("an idle connection holds %d bytes", each)
		}
		t.Logf("%d idle connections hold %d bytes each", c.size, each)
		return nil
	})
}

func TestTenThousandIdleConnections(t *testing.T) {
	t.Parallel()
	c := gather(t, "shm", 10_000)
	c.fitsBudget(t)
	for i, r := range []remote{c.server, c.client} {
		now := r.usage()
		require.Equal(t, c.size, now.Conns)
		require.Less(t, now.Descriptors-c.empty[i].Descriptors, 20, "a connection has no descriptor of its own")
	}
	c.carry(100)
	c.client.do("drop")
	// The runtime never frees the record of a goroutine.
	c.empty[0].Heap += int64(c.size) * 300
	c.server.returnsTo(c.empty[0])
	c.client.returnsTo(c.empty[1])
}

func TestIdleMemoryAfterBulk(t *testing.T) {
	t.Parallel()
	c := gather(t, "shm", 400)
	for range 2 { // pages that were given back work again, and go again
		c.client.do("carry", bulk)
		c.fitsBudget(t)
	}
}

func TestDialsAndClosesLeakNothing(t *testing.T) {
	t.Parallel()
	onFastNetworks(t, func(t *testing.T, network string) {
		dials, batch := 100_000, 5000
		if network != "shm" && !testenv.Long() || testenv.Race {
			dials = testenv.Scale(10_000, 100)
		}
		batch = testenv.Scale(batch, 100)
		server, client := startOn(t, network), startOn(t, network)
		address := server.serve(network, testnet.AnyPort(t, network))
		before := [2]usage{server.baseline(network, address), client.baseline(network, address)}
		for range dials / batch {
			client.do("visits", network, address, batch)
		}
		server.returnsTo(before[0])
		client.returnsTo(before[1])
	})
}

func TestListenersLeakNothing(t *testing.T) {
	t.Parallel()
	onFastNetworks(t, func(t *testing.T, network string) {
		p := startAs(t, testenv.Spec{Env: []string{eager}})
		address := p.serve(network, testnet.AnyPort(t, network))
		before := p.baseline(network, address)
		for range testenv.Scale(100, 5) {
			p.do("close-listener")
			address = p.serve(network, testnet.AnyPort(t, network))
			p.do("stay", network, address)
		}
		p.returnsTo(before)
	})
}

// settle outlasts the timers that give memory back.
const settle = 6 * time.Second

// BenchmarkAtRest reports what idle connections cost both processes together.
func BenchmarkAtRest(b *testing.B) {
	b.Run("memory/shm/10000", func(b *testing.B) {
		for b.Loop() {
			c := gather(b, "shm", 10_000)
			time.Sleep(settle)
			b.ReportMetric(float64(c.each())/1024, "KiB/conn")
			c.client.do("carry", bulk)
			time.Sleep(settle)
			b.ReportMetric(float64(c.each())/1024, "KiB/conn-after-bulk")
		}
		b.ReportMetric(0, "ns/op")
	})
	for _, network := range []string{"shm", "rdma", "tcp"} {
		b.Run("cpu/"+network+"/1000", func(b *testing.B) {
			for b.Loop() {
				c := gather(b, network, 1000)
				time.Sleep(settle)
				used := func() int { return number(c.server.do("cpu")) + number(c.client.do("cpu")) }
				before, start := used(), time.Now()
				time.Sleep(16 * time.Second) // one round of keepalives
				b.ReportMetric(100*float64(used()-before)/float64(time.Since(start)), "%-of-a-core")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
