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

// The memory that both ends of an idle anchored connection may hold, besides what
// they would on TCP: before its stream has moved, and after.
const unmovedBudget, movedBudget = 8 << 10, 22 << 10

// A fleet is many connections, spread over enough pairs of processes for the
// usual limits on descriptors and ports.
type fleet []crowd

func gatherFleet(t testing.TB, network string, size int) (f fleet) {
	const most = 12_500
	for ; size > 0; size -= most {
		f = append(f, gather(t, network, min(size, most)))
	}
	return f
}

// each returns the memory of one connection. It leaves out the kernel's sockets,
// which an anchored connection has just as TCP does.
func (f fleet) each() (sum int64) {
	for _, c := range f {
		sum += c.each()
	}
	return sum / int64(len(f))
}

func (f fleet) moved() (n int) {
	for _, c := range f {
		n += number(c.client.do("moved"))
	}
	return n
}

// moveUp uses every connection until all have moved.
func (c crowd) moveUp(t testing.TB) {
	for round := 0; number(c.client.do("moved")) < c.size; round++ {
		require.Less(t, round, 200, "only %s of %d streams have moved up", c.client.do("moved"), c.size)
		c.client.do("chat", 64)
		if round > 10 {
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (f fleet) release() {
	for _, c := range f {
		c.client.Release()
		c.server.Release()
	}
}

func TestIdleAnchoredConnections(t *testing.T) {
	t.Parallel()
	const size = 1000
	plain := gatherFleet(t, "tcp", size)
	onTCP := plain.each()
	plain.release()
	f := gatherFleet(t, testnet.Auto, size)
	fits := func(budget int64) {
		testenv.Eventually(t, func() error {
			if extra := f.each() - onTCP; extra > budget {
				time.Sleep(500 * time.Millisecond) // measuring is costly
				return fmt.Errorf("an idle connection holds %d bytes more than on TCP", extra)
			}
			return nil
		})
	}
	require.Zero(t, f.moved(), "a connection that was used once has a link")
	fits(unmovedBudget)
	for _, c := range f {
		c.moveUp(t)
	}
	fits(movedBudget)
}

// BenchmarkIdleAnchored reports the memory of 100,000 idle connections, for both
// ends together: before their streams have moved, and after.
func BenchmarkIdleAnchored(b *testing.B) {
	const size = 100_000
	for b.Loop() {
		plain := gatherFleet(b, "tcp", size)
		onTCP := plain.each()
		plain.release()
		b.ReportMetric(float64(onTCP)/1024, "KiB/conn-on-TCP")

		f := gatherFleet(b, testnet.Auto, size)
		time.Sleep(settle)
		require.Zero(b, f.moved())
		b.ReportMetric(float64(f.each()-onTCP)/1024, "KiB/conn-more-unmoved")
		// To move them all takes minutes, so each crowd is weighed in its turn.
		var silent, beating int64
		for _, c := range f {
			c.moveUp(b)
			time.Sleep(settle)
			silent += c.each() - onTCP
			c.carry(64)
			time.Sleep(settle)
			beating += c.each() - onTCP
		}
		b.ReportMetric(float64(silent)/float64(len(f))/1024, "KiB/conn-more-moved")
		b.ReportMetric(float64(beating)/float64(len(f))/1024, "KiB/conn-more-after-a-heartbeat")
		f.release()
	}
	b.ReportMetric(0, "ns/op")
}
