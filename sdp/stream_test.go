package sdp

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

func TestConfirm(t *testing.T) {
	onLinks(t, func(w *world) {
		require.ErrorIs(w, w.b.AwaitConfirm(time.Now().Add(time.Second)), os.ErrDeadlineExceeded)
		require.NoError(w, w.a.Confirm())
		require.NoError(w, w.b.AwaitConfirm(time.Now().Add(time.Second)))
		settleDown()
		w.together(func() { w.send(w.a, 0, 10) }, func() { w.receive(w.b, 0, 10) })
	})
}

func TestAbandonedDialIsNotConfirmed(t *testing.T) {
	onLinks(t, func(w *world) {
		w.a.Abort()
		require.ErrorIs(w, w.b.AwaitConfirm(time.Now().Add(time.Second)), syscall.ECONNRESET)
	})
}

func TestHalfClose(t *testing.T) {
	onLinks(t, func(w *world) {
		w.send(w.a, 0, 1000)
		require.NoError(w, w.a.CloseWrite())
		_, err := w.a.Write(stream[:1])
		require.ErrorIs(w, err, syscall.EPIPE)
		w.receive(w.b, 0, 1000)
		require.Equal(w, io.EOF, readError(w.b))

		time.Sleep(forever)
		w.together(func() { w.send(w.b, 0, 20<<10) }, func() { w.receive(w.a, 0, 20<<10) })
		require.NoError(w, w.b.Close())
		require.Equal(w, io.EOF, readError(w.a))
	})
}

func TestCloseBehindAClosedWindowLosesNothing(t *testing.T) {
	onLinks(t, func(w *world) {
		require.NoError(w, w.b.SetReadBuffer(0))
		n := w.fill(w.a, 0)
		require.NoError(w, w.a.Close())
		require.ErrorIs(w, w.a.Close(), net.ErrClosed)
		settleDown()
		w.receive(w.b, 0, n)
		require.Equal(w, io.EOF, readError(w.b))
	})
}

func TestCloseWithUnreadDataResets(t *testing.T) {
	onLinks(t, func(w *world) {
		w.send(w.a, 0, 10)
		w.send(w.b, 0, 20)
		settleDown()
		require.NoError(w, w.b.Close())
		w.receive(w.a, 0, 20)
		require.ErrorIs(w, readError(w.a), syscall.ECONNRESET)
	})
}

func TestCloseWakesBlockedCalls(t *testing.T) {
	onLinks(t, func(w *world) {
		require.NoError(w, w.b.SetReadBuffer(0))
		w.together(func() { assert.ErrorIs(w, readError(w.a), net.ErrClosed) }, func() {
			_, err := w.a.Write(stream)
			assert.ErrorIs(w, err, net.ErrClosed)
		}, func() {
			settleDown()
			assert.NoError(w, w.a.Close())
		})
	})
}

func TestWriteToAClosedPeer(t *testing.T) {
	onLinks(t, func(w *world) {
		require.NoError(w, w.b.Close())
		settleDown()
		w.send(w.a, 0, 10)
		_, err := w.a.Write(stream[:10])
		require.ErrorIs(w, err, syscall.EPIPE)
	})
}

func TestDeadlines(t *testing.T) {
	onLinks(t, func(w *world) {
		w.together(func() { assert.ErrorIs(w, readError(w.b), os.ErrDeadlineExceeded) }, func() {
			settleDown()
			assert.NoError(w, w.b.SetDeadline(time.Now().Add(time.Second)))
		})
		w.send(w.a, 0, 10)
		settleDown()
		require.ErrorIs(w, readError(w.b), os.ErrDeadlineExceeded, "a past deadline wins over data")
		require.NoError(w, w.b.SetDeadline(time.Time{}))
		w.receive(w.b, 0, 10)
	})
}

func TestEvictionKeepsUnreadBytes(t *testing.T) {
	onLinks(t, func(w *world) {
		w.send(w.a, 0, 40)
		settleDown()
		w.pair.Evict()
		settleDown()
		require.True(w, w.pair.Closed(0) && w.pair.Closed(1))
		w.receive(w.b, 0, 40)
		require.ErrorIs(w, readError(w.b), syscall.ENETDOWN)
	})
}

func TestCoalescing(t *testing.T) {
	for _, noDelay := range []bool{true, false} {
		play(t, scene{link: memlink.Config{Remote: true, Buffers: 256, RecvSize: 1024}}, func(w *world) {
			require.NoError(w, w.a.SetNoDelay(noDelay))
			w.send(w.a, 0, 1)
			require.EqualValues(w, 1, w.a.Counters().MessagesSent, "a lone write leaves at once")
			for i := 1; i < 100; i++ {
				w.send(w.a, i, i+1)
			}
			w.together(func() { w.receive(w.b, 0, 100) })
			require.Equal(w, map[bool]uint64{true: 100, false: 2}[noDelay], w.a.Counters().MessagesSent)
		})
	}
}

func TestWriteBuffersIsOneMessage(t *testing.T) {
	play(t, scene{link: links["large"]}, func(w *world) {
		n, err := w.a.WriteBuffers([][]byte{stream[:10], nil, stream[10:5000], stream[5000:5001]})
		require.NoError(w, err)
		require.Equal(w, 5001, n)
		require.EqualValues(w, 1, w.a.Counters().MessagesSent)
		w.receive(w.b, 0, n)
	})
}

func TestBuffersGrowWithTraffic(t *testing.T) {
	play(t, scene{link: links["growing"]}, func(w *world) {
		w.together(func() { w.send(w.a, 0, 1<<20) }, func() { w.receive(w.b, 0, 1<<20) })
		require.Less(w, w.a.Counters().MessagesSent, uint64(200))
		require.Less(w, w.ringBytes(w.a), w.ringBytes(w.b), "only the receiver's buffers grow")
	})
}

func TestKeepAliveReachesTheLink(t *testing.T) {
	play(t, scene{link: links["remote"]}, func(w *world) {
		require.NoError(w, w.a.SetKeepAlive(time.Second))
		require.Equal(w, time.Second, w.pair.KeepAlive(0))
		w.pair.Break()
		require.ErrorIs(w, readError(w.a), syscall.ETIMEDOUT)
	})
}
