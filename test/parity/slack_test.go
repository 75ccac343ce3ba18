//go:build linux

package parity

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/testenv"
	"github.com/sdpnet/sdpnet/internal/testnet"
)

// Programs that write on both ends before either reads depend on the slack.
func TestSlackInBothDirections(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		// The kernel's slack varies with its settings and its overhead.
		slack := 4_000_000
		if network == "tcp" {
			slack = testenv.Scale(1<<20, 32<<10)
		}
		for _, size := range []int{1, 100, 4096, 65537, slack} {
			t.Run(fmt.Sprint(size), func(t *testing.T) {
				total := min(slack, size*testenv.Scale(50_000, 1000))
				a, b := testnet.Pair(t, network)
				for id, c := range []sdpnet.Conn{a, b} {
					s := testnet.Stream{ID: uint32(id)}
					require.NoError(t, testnet.Do(t, func() error { return s.Send(c, total, size) }))
					require.NoError(t, c.CloseWrite())
				}
				drained(t, b, testnet.Stream{ID: 0, Offset: int64(total)})
				drained(t, a, testnet.Stream{ID: 1, Offset: int64(total)})
			})
		}
	})
}

// A reader that has read a little and then stopped gives the same slack.
func TestSlackReturnsAfterReading(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		var out, in testnet.Stream
		chunk := testenv.Scale(1<<20, 32<<10)
		for range 8 {
			require.NoError(t, testnet.Do(t, func() error { return out.Send(a, chunk, 10_000) }))
			require.NoError(t, testnet.Do(t, func() error { return in.Receive(b, int(out.Offset-in.Offset)-3, 7_000) }))
		}
	})
}

func heapInUse() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestFullConnectionHoldsUpNothingElse(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
		before := heapInUse()
		sent := fill(t, a)
		blocked := testnet.Go(func() error { return sent.Send(a, 8<<20, 64<<10) }).Blocked(t)

		// The other direction, and a neighbor that shares the listener.
		var out, in testnet.Stream
		n := testenv.Scale(8<<20, 512<<10)
		back := testnet.Go(func() error { return out.Send(b, n, 64<<10) })
		require.NoError(t, testnet.Do(t, func() error { return in.Receive(a, n, 64<<10) }))
		require.NoError(t, back.Wait(t))
		go testnet.ServeEcho(l)
		neighbor := testnet.Dial(t, network, l.Addr().String())
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(neighbor, 1, n) }))

		blocked.Blocked(t)
		require.Less(t, heapInUse()-before, int64(16<<20), "memory must stay flat while a writer is blocked")
		var got testnet.Stream
		reader := testnet.Go(func() error { return got.Drain(b) })
		require.NoError(t, blocked.Wait(t))
		require.NoError(t, a.Close())
		require.EqualError(t, reader.Wait(t), "EOF")
		require.Equal(t, sent.Offset, got.Offset)
	})
}

func TestSmallReadBufferShrinksSlack(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, b.SetReadBuffer(64<<10))
		require.NoError(t, a.SetWriteBuffer(64<<10))
		sent := fill(t, a)
		require.Less(t, sent.Offset, int64(2<<20))
		require.NoError(t, a.Close())
		drained(t, b, sent)
	})
}
