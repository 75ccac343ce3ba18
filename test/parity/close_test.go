//go:build linux

package parity

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestCloseOfFullConnectionKeepsItsData(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		sent := fill(t, a)
		require.NoError(t, testnet.Do(t, a.Close))
		drained(t, b, sent)
	})
}

func TestCloseOfBothFullDirections(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		fill(t, a)
		fill(t, b)
		require.NoError(t, testnet.Do(t, a.Close))
		require.ErrorIs(t, testnet.Do(t, func() error { return new(testnet.Stream).Drain(b) }), syscall.ECONNRESET)
		require.NoError(t, testnet.Do(t, b.Close))
	})
}

// What an interrupted Write counted arrives, and nothing more.
func TestCloseUnderWriteCountsExactly(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for i := range testenv.Scale(30, 4) {
			a, b := testnet.Pair(t, network)
			var out, in testnet.Stream
			writer := testnet.Go(func() error { return flood(a, &out) })
			reader := testnet.Go(func() error { return in.Drain(b) })
			time.Sleep(rand.N(testenv.Scale(2*time.Millisecond, 100*time.Millisecond)))
			if i%2 == 0 {
				require.NoError(t, testnet.Do(t, a.Close))
				require.ErrorIs(t, writer.Wait(t), net.ErrClosed)
			} else {
				require.NoError(t, testnet.Do(t, a.CloseWrite))
				require.ErrorIs(t, writer.Wait(t), syscall.EPIPE)
			}
			require.Equal(t, io.EOF, reader.Wait(t))
			require.Equal(t, out.Offset, in.Offset)
		}
	})
}

func TestOneOfConcurrentClosesSucceeds(t *testing.T) {
	onPairs(t, func(t *testing.T, a, _ sdpnet.Conn) {
		var calls []*testnet.Call
		for range 8 {
			calls = append(calls, testnet.Go(a.Close))
		}
		succeeded := 0
		for _, call := range calls {
			if err := call.Wait(t); err == nil {
				succeeded++
			} else {
				require.ErrorIs(t, err, net.ErrClosed)
			}
		}
		require.Equal(t, 1, succeeded)
	})
}

func TestWritesToClosedPeerFail(t *testing.T) {
	onPairs(t, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, b, "last words")
		require.NoError(t, b.Close())
		err := testnet.Do(t, func() error { return writeUntilError(a) })
		require.True(t, gone(err), "%v", err)
		// An HTTP client reads the early answer to a request that it could not finish.
		expect(t, a, "last words")
		require.Error(t, readError(t, a))
	})
}

// A peer that closes having read everything must not turn the end of its own
// data into a reset, whatever the protocol still has to tell it.
func TestCleanCloseAfterExchangeIsNoReset(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		for range testenv.Scale(100, 8) {
			a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
			request, response := rand.IntN(1<<rand.IntN(20)), rand.IntN(1<<rand.IntN(20))
			server := testnet.Go(func() error {
				return errors.Join(new(testnet.Stream).Receive(b, request, 9000), new(testnet.Stream).Send(b, response, 50_000), b.Close())
			})
			require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Send(a, request, 50_000) }))
			if rand.IntN(2) == 0 {
				require.NoError(t, a.CloseWrite())
			}
			drained(t, a, testnet.Stream{Offset: int64(response)})
			require.NoError(t, server.Wait(t))
			require.NoError(t, a.Close())
		}
	})
}

func TestHalfCloseLeavesTheOtherDirectionOpen(t *testing.T) {
	t.Parallel()
	testenv.AllTransports(t, func(t *testing.T, network string) {
		t.Parallel()
		l := testnet.Listen(t, network)
		a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
		require.NoError(t, l.Close())
		require.NoError(t, a.CloseWrite())
		require.NoError(t, b.CloseRead())
		require.Equal(t, io.EOF, readError(t, b))

		// Outlast the timers for idle memory, or in the long form every timer.
		pause := 3 * time.Second
		if testenv.Long() {
			pause = 70 * time.Second
		}
		time.Sleep(pause)
		var sent testnet.Stream
		n := testenv.Scale(16<<20, 1<<20)
		writer := testnet.Go(func() error { return errors.Join(sent.Send(b, n, 100_000), b.Close()) })
		drained(t, a, testnet.Stream{Offset: int64(n)})
		require.NoError(t, writer.Wait(t))
	})
}

// A new connection may take a closed one's memory. Nothing of the old one,
// neither its bytes nor a late call, may reach the new one.
func TestClosedConnectionCannotTouchItsSuccessor(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		var old []sdpnet.Conn
		for range testenv.Scale(100, 6) {
			a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
			for _, c := range old {
				for _, p := range probes {
					_, _ = p.call(c)
				}
			}
			works(t, a, b)
			write(t, a, "left behind")
			write(t, b, "left behind")
			old = []sdpnet.Conn{a, b}
			require.NoError(t, errors.Join(a.Close(), b.Close()))
		}
	})
}
