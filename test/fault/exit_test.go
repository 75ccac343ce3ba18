//go:build linux

package fault

import (
	"errors"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// onMovedLinks is [onLinks] for plain TCP, and for anchored streams that have moved.
func onMovedLinks(t *testing.T, f func(t *testing.T, connect func() link)) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		at := moved
		if !testenv.Anchored(network) {
			at = fresh
		}
		for _, role := range []string{"dialer", "listener"} {
			t.Run(role, func(t *testing.T) {
				f(t, func() link { return newLink(t, network, role, at) })
			})
		}
	})
}

// quiesce outlasts the timers that a stream's last call has started.
func quiesce() { time.Sleep(testenv.Scale(200*time.Millisecond, 2*time.Second)) }

// whole checks that k gives exactly n bytes, and then EOF.
func (k link) whole(t *testing.T, n int) {
	t.Helper()
	var in testnet.Stream
	err := testnet.Do(t, func() error { return in.Drain(k) })
	require.Equal(t, io.EOF, err, "after %d of %d bytes", in.Offset, n)
	require.EqualValues(t, n, in.Offset)
}

func TestReturnFromMainLosesNoWrite(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		for _, burst := range []struct {
			writes, size int
			delay        bool
		}{{10, 64, false}, {16, 64 << 10, false}, {20_000, 64, false}, {2, 64, true}} {
			t.Logf("%+v", burst)
			// If the reader is held up, a whole burst goes by TCP.
			testenv.Eventually(t, func() error {
				k := connect()
				if burst.delay {
					k.peer.do("delay")
				}
				before := testnet.FastBytes(k.Conn)
				k.peer.Send("write-and-exit", burst.writes, burst.size)
				k.whole(t, burst.writes*burst.size)
				require.NoError(t, k.peer.Wait())
				if testenv.Anchored(k.network) && burst.writes > 10 && testnet.FastBytes(k.Conn) == before {
					return errors.New("no burst takes the link")
				}
				return nil
			})
		}
	})
}

// The writer's kernel still has bytes to send, which a single byte from the reader's
// end would make it drop.
func TestExitWithBytesStillInTheKernel(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		written := number(k.peer.do("fill"))
		require.NoError(t, k.peer.Wait())
		quiesce()
		k.whole(t, written)
	})
}

func TestDeathWithAnUnreadUploadIsAReset(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		require.NoError(t, testnet.Do(t, func() error {
			return errors.Join(new(testnet.Stream).Send(k, 50_000, 50_000), k.CloseWrite())
		}))
		quiesce()
		k.peer.Kill()
		require.ErrorIs(t, testnet.Do(t, func() error { return new(testnet.Stream).Drain(k) }), syscall.ECONNRESET)
	})
}

// A reset that follows a FIN is shown only to writers.
func TestDeathAfterAHalfCloseIsAnEOF(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.Send("half-close")
		_, err := k.peer.answer()
		require.NoError(t, err)
		quiesce()
		require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Send(k, 100, 100) }))
		k.peer.Kill()
		quiesce()
		k.whole(t, 0)
	})
}

func TestDeathAfterReadingAnUploadIsAnEOF(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.Send("receive", 50_000)
		require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Send(k, 50_000, 50_000) }))
		_, err := k.peer.answer()
		require.NoError(t, err)
		k.peer.Kill()
		k.whole(t, 0)
	})
}
