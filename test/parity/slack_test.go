//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// Programs that write on both ends before either reads depend on the slack.
func TestSlackInBothDirections(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		// The kernel's slack, which an anchored stream has too, varies with its settings and its overhead.
		slack := 4_000_000
		if network == "tcp" || testenv.Anchored(network) {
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

// The kernel has room, so the Write need not wait for a reader that would take minutes.
func TestSmallWriteBehindABacklogThatIsReadSlowly(t *testing.T) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		a, b := testnet.Pair(t, network)
		var out, in testnet.Stream
		require.NoError(t, testnet.Do(t, func() error { return out.Send(a, testenv.Scale(2<<20, 32<<10), 64<<10) }))
		var written atomic.Bool
		reader := testnet.Go(func() (err error) {
			for err == nil && !written.Load() {
				for start := time.Now(); time.Since(start) < 100*time.Microsecond; {
				}
				err = in.Receive(b, 1, 1)
			}
			return err
		})
		for range 20 {
			time.Sleep(time.Millisecond)
			require.NoError(t, testnet.Do(t, func() error { return out.Send(a, 1, 1) }))
		}
		written.Store(true)
		require.NoError(t, reader.Wait(t))
	})
}

func heapInUse() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestFullConnectionHoldsUpNothingElse(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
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

// Idle connections give their memory back. Unread bytes, and bytes written at
// any moment of that, must survive it.
func TestUnreadDataSurvivesIdleness(t *testing.T) {
	t.Parallel()
	testenv.AllTransports(t, func(t *testing.T, network string) {
		t.Parallel()
		l := testnet.Listen(t, network)
		var calls []*testnet.Call
		for id := range testenv.Scale[uint32](200, 8) {
			a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
			if id%2 == 0 {
				a, b = b, a
			}
			calls = append(calls, testnet.Go(func() error {
				out, in := testnet.Stream{ID: id}, testnet.Stream{ID: id}
				first, second := 1+rand.IntN(1<<rand.IntN(19)), rand.IntN(1<<rand.IntN(19))
				err := errors.Join(out.Send(a, first, 5000), in.Receive(b, []int{0, first / 2, first}[id%3], 5000))
				pause := rand.N(3500 * time.Millisecond)
				time.Sleep(pause)
				err = errors.Join(err, out.Send(a, second, 50_000), a.Close())
				time.Sleep(3500*time.Millisecond - pause)
				if end := in.Drain(b); !errors.Is(end, io.EOF) || in != out {
					return errors.Join(err, fmt.Errorf("%d of %d bytes, then %w", in.Offset, out.Offset, end))
				}
				return err
			}))
		}
		for _, call := range calls {
			require.NoError(t, call.Wait(t))
		}
	})
}

// The slack of all connections together has a limit. At it, memory stays flat,
// other connections go on, and nothing is lost.
func TestSlackOfTheWholeProcess(t *testing.T) {
	const conns, budget = 100, 256 << 20
	l := testnet.Listen(t, "shm")
	var writers []*testnet.Call
	var readers []sdpnet.Conn
	for id := range uint32(conns) {
		a := testnet.Dial(t, "shm", l.Addr().String())
		readers = append(readers, testnet.Accept(t, l))
		writers = append(writers, testnet.Go(func() error {
			return errors.Join((&testnet.Stream{ID: id}).Send(a, 4_000_000, 64<<10), a.Close())
		}))
	}
	testenv.Eventually(t, func() error {
		if held := sdpnet.ReadStats().BufferedBytes; held < budget*9/10 {
			return fmt.Errorf("only %d bytes are buffered", held)
		}
		return nil
	})
	go testnet.ServeEcho(l)
	neighbor := testnet.Dial(t, "shm", l.Addr().String())
	require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(neighbor, 1, 8<<20) }))
	require.Less(t, sdpnet.ReadStats().BufferedBytes, int64(budget+conns*256<<10))
	for id, c := range readers {
		drained(t, c, testnet.Stream{ID: uint32(id), Offset: 4_000_000})
		require.NoError(t, writers[id].Wait(t))
	}
}
