//go:build linux

package zerocopy

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func testedAdapter(t *testing.T) sdpnet.Adapter {
	adapter, err := sdpnet.AdapterFor(netip.MustParseAddr(testenv.Host(t, "rdma")))
	require.NoError(t, err)
	return adapter
}

// withAndWithoutWindows runs f as on both kinds of device.
func withAndWithoutWindows(t *testing.T, f func(t *testing.T, windows bool)) {
	adapter := testedAdapter(t)
	defer rdma.NoWindows.Store(false)
	for name, windows := range map[string]bool{"windows": true, "regions": false} {
		rdma.NoWindows.Store(!windows)
		t.Run(name, func(t *testing.T) {
			testenv.NeedFeature(t, "memory windows", adapter.MemoryWindows || !windows)
			f(t, windows)
		})
	}
}

// inEveryMode runs f on a new connection for each way of not copying.
func inEveryMode(t *testing.T, f func(p *pair)) {
	withAndWithoutWindows(t, func(t *testing.T, windows bool) {
		for _, mode := range []sdpnet.ZeroCopyMode{sdpnet.ZeroCopyRead, sdpnet.ZeroCopyWrite} {
			t.Run(mode.String(), func(t *testing.T) {
				testenv.NeedFeature(t, "RDMA reads that we can use", mode != sdpnet.ZeroCopyRead || testedAdapter(t).Ports[0].Fabric != "iwarp")
				p := connect(t, sdpnet.Options{ZeroCopy: mode})
				p.windows = windows
				f(p)
			})
		}
	})
}

type pair struct {
	*testing.T
	a, b    net.Conn
	windows bool
}

func connect(t *testing.T, options sdpnet.Options) *pair { return connectUnlike(t, options, options) }

func connectUnlike(t *testing.T, a, b sdpnet.Options) *pair {
	l, err := (&sdpnet.ListenConfig{Options: b}).Listen(t.Context(), "rdma", testnet.AnyPort(t, "rdma"))
	require.NoError(t, err)
	defer l.Close()
	return &pair{T: t, a: dial(t, a, l.Addr().String()), b: testnet.Accept(t, l)}
}

func dial(t *testing.T, options sdpnet.Options, address string) net.Conn {
	c, err := (&sdpnet.Dialer{Options: options, Timeout: testenv.Patience()}).Dial("rdma", address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// scramble gives b new contents, in which no two pages are alike.
func scramble(b []byte) []byte {
	const period = 4099
	n := min(len(b), period)
	for i := range n {
		b[i] = byte(rand.Uint32())
	}
	for ; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
	return b
}

// move sends from to a reader that is waiting with to, and returns how many
// bytes were not copied.
func (p *pair) move(from, to []byte) int {
	p.Helper()
	before := sdpnet.InfoOf(p.a).Counters.BytesNotCopied
	reading := testnet.Go(func() error {
		_, err := io.ReadFull(p.b, to)
		return err
	})
	time.Sleep(time.Millisecond)
	require.NoError(p, testnet.Do(p, func() error {
		_, err := p.a.Write(from)
		return err
	}))
	require.NoError(p, reading.Wait(p))
	require.True(p, bytes.Equal(from, to), "wrong bytes")
	return int(sdpnet.InfoOf(p.a).Counters.BytesNotCopied - before)
}

// maxHead is the most that is copied of each transfer, and maxRegion its most bytes.
const (
	maxHead   = 256
	maxRegion = 16 << 20
)

// moveUncopied repeats move until only heads are copied. On a busy machine the
// reader may be too late, which is no fault.
func (p *pair) moveUncopied(from, to []byte) {
	p.Helper()
	for range 20 {
		if p.move(from, to) >= len(from)-maxHead*(1+len(from)/maxRegion) {
			return
		}
	}
	p.Fatalf("%d bytes were copied every time", len(from))
}

func newBuffer(t *testing.T, n int) []byte {
	b, err := sdpnet.NewBuffer(n)
	require.NoError(t, err)
	t.Cleanup(b.Free)
	return b.Bytes()
}
