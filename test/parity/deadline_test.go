//go:build linux

package parity

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestDeadlineNeverFiresEarly(t *testing.T) {
	onPairs(t, func(t *testing.T, a, b sdpnet.Conn) {
		for _, d := range []time.Duration{1, time.Microsecond, 30 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
			deadline := time.Now().Add(d)
			require.NoError(t, a.SetReadDeadline(deadline))
			require.ErrorIs(t, readError(t, a), os.ErrDeadlineExceeded)
			require.False(t, time.Now().Before(deadline))
			require.ErrorIs(t, readError(t, a), os.ErrDeadlineExceeded, "it stays passed")
		}
		require.NoError(t, a.SetReadDeadline(never))
		works(t, a, b)
	})
}

func TestDeadlineMovesUnderBlockedRead(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, a.SetReadDeadline(time.Now().Add(time.Hour)))
		read := goRead(a).Blocked(t)
		require.NoError(t, a.SetWriteDeadline(longAgo))
		read.Blocked(t)
		require.NoError(t, a.SetReadDeadline(time.Now().Add(time.Millisecond)))
		require.ErrorIs(t, read.Wait(t), os.ErrDeadlineExceeded)

		// The timer of a replaced deadline must not fire, and far dates must not overflow.
		for _, later := range []time.Time{never, time.Now().Add(math.MaxInt64), time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC), time.Unix(1<<40, 0)} {
			require.NoError(t, a.SetReadDeadline(time.Now().Add(2*time.Millisecond)))
			require.NoError(t, a.SetReadDeadline(later))
			read = goRead(a).Blocked(t)
			write(t, b, "x")
			require.NoError(t, read.Wait(t), later)
		}
		for _, earlier := range []time.Time{time.Unix(0, 0), time.Unix(-1<<40, 0), never.Add(1)} {
			require.NoError(t, a.SetReadDeadline(earlier))
			require.ErrorIs(t, readError(t, a), os.ErrDeadlineExceeded, earlier)
		}
	})
}

func TestDeadlineWakesEveryWaiter(t *testing.T) {
	onPair(t, func(t *testing.T, a, _ sdpnet.Conn) {
		var calls []*testnet.Call
		for range 4 {
			calls = append(calls, goRead(a), testnet.Go(func() error { _, err := a.Write(zeros); return err }))
		}
		calls[0].Blocked(t)
		require.NoError(t, a.SetDeadline(time.Now().Add(time.Millisecond)))
		for _, call := range calls {
			require.ErrorIs(t, call.Wait(t), os.ErrDeadlineExceeded)
		}
	})
}

// A deadline must also end a loop of calls that never have to wait.
func TestDeadlineStopsBusyTransfer(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		var out, in testnet.Stream
		writer := testnet.Go(func() error { return flood(a, &out) })
		require.NoError(t, b.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
		require.ErrorIs(t, testnet.Do(t, func() error { return in.Drain(b) }), os.ErrDeadlineExceeded)

		require.NoError(t, b.SetReadDeadline(never))
		reader := testnet.Go(func() error { return in.Drain(b) })
		require.NoError(t, a.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		require.ErrorIs(t, writer.Wait(t), os.ErrDeadlineExceeded)
		require.NoError(t, a.CloseWrite())
		require.EqualError(t, reader.Wait(t), "EOF")
		require.Equal(t, out.Offset, in.Offset)
	})
}

func TestTimedOutWriteCountsExactly(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		sent := fill(t, a)
		require.NoError(t, a.CloseWrite())
		drained(t, b, sent)
	})
}

// Deadlines that strike at random in both ends' calls lose and repeat nothing.
func TestTransferThroughDeadlineStorm(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		total := testenv.Scale[int64](48<<20, 2<<20)
		soon := func() time.Time {
			return time.Now().Add(rand.N(testenv.Scale(300*time.Microsecond, 20*time.Millisecond)))
		}
		pump := func(arm func(time.Time) error, move func(s *testnet.Stream, n int) error) *testnet.Call {
			return testnet.Go(func() error {
				for s := new(testnet.Stream); s.Offset < total; {
					err := errors.Join(arm(soon()), move(s, int(min(total-s.Offset, 1+rand.Int64N(1<<rand.IntN(21))))))
					if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
						return err
					}
				}
				return nil
			})
		}
		writer := pump(a.SetWriteDeadline, func(s *testnet.Stream, n int) error { return s.Send(a, n, n) })
		reader := pump(b.SetReadDeadline, func(s *testnet.Stream, n int) error { return s.Receive(b, n, n) })
		require.NoError(t, reader.Wait(t))
		require.NoError(t, writer.Wait(t))
		require.NoError(t, errors.Join(a.Close(), b.SetReadDeadline(never)))
		require.EqualError(t, readError(t, b), "EOF")
	})
}

// net/http parks a Read during each request and cancels it with a past deadline.
func TestCancelledBackgroundRead(t *testing.T) {
	onPairs(t, func(t *testing.T, a, b sdpnet.Conn) {
		for i := range testenv.Scale(1000, 30) {
			read := goRead(a)
			if i%50 == 0 {
				time.Sleep(100 * time.Microsecond)
			}
			require.NoError(t, a.SetReadDeadline(longAgo))
			require.ErrorIs(t, read.Wait(t), os.ErrDeadlineExceeded)
			require.NoError(t, a.SetReadDeadline(never))
			works(t, a, b)
		}
	})
}
