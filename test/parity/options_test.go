//go:build linux

package parity

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestDelayedWritesStillArrive(t *testing.T) {
	onPairs(t, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, a.SetNoDelay(false))
		for _, flush := range []func() error{
			func() error { return nil },
			func() error { return a.SetNoDelay(true) },
			func() error { return a.SetNoDelay(false) },
			a.Close,
		} {
			for _, s := range []string{"a", "b", "c"} {
				write(t, a, s)
			}
			require.NoError(t, flush())
			expect(t, b, "abc")
		}
		require.Equal(t, io.EOF, readError(t, b))
	})
}

func TestKeepAliveSparesLivePeer(t *testing.T) {
	t.Parallel()
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		t.Parallel()
		eager := net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}
		require.NoError(t, errors.Join(a.SetKeepAliveConfig(eager), b.SetKeepAliveConfig(eager)))
		read := goRead(a)
		time.Sleep(2500 * time.Millisecond)
		read.Blocked(t)
		write(t, b, "x")
		require.NoError(t, read.Wait(t))
		works(t, a, b)
	})
}

func TestExtremeBufferSizes(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, size := range []int{-1, 0, 1, math.MaxInt32} {
			a, b := testnet.Pair(t, network)
			require.NoError(t, errors.Join(a.SetReadBuffer(size), a.SetWriteBuffer(size)))
			go testnet.Echo(b)
			require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(a, 1, 10_000) }), size)
		}
	})
}

func TestPositiveLingerDelivers(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, errors.Join(a.SetLinger(0), a.SetLinger(5)))
		var sent testnet.Stream
		writer := testnet.Go(func() error { return errors.Join(sent.Send(a, 500_000, 500_000), a.Close()) })
		drained(t, b, testnet.Stream{Offset: 500_000})
		require.NoError(t, writer.Wait(t))
	})
}

func TestWriteBuffersConsumesWhatItWrote(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, errors.Join(b.SetReadBuffer(64<<10), a.SetWriteBuffer(64<<10)))
		const total = 3 << 20
		var bufs net.Buffers // more pieces than one writev takes
		for data, i := (testnet.Stream{}).Peek(total), 0; len(data) > 0; i++ {
			n := min(len(data), i%7*500)
			bufs, data = append(bufs, data[:n]), data[n:]
		}
		require.NoError(t, a.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		first, err := sdpnet.WriteBuffers(a, &bufs)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)

		require.NoError(t, a.SetWriteDeadline(never))
		var second int64
		writer := testnet.Go(func() (err error) {
			second, err = sdpnet.WriteBuffers(a, &bufs)
			return errors.Join(err, a.CloseWrite())
		})
		drained(t, b, testnet.Stream{Offset: total})
		require.NoError(t, writer.Wait(t))
		require.EqualValues(t, total, first+second)
		require.Empty(t, bufs)
	})
}
