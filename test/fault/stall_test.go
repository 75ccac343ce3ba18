//go:build linux

package fault

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestStoppedPeerTakesManySmallWrites(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.Stop()
		require.NoError(t, testnet.Do(t, func() error {
			return errors.Join(new(testnet.Stream).Send(k, 1000*100, 100), k.Close())
		}))
		k.peer.Continue()
		require.Equal(t, "100000", k.peer.do("drain"))
	})
}

func TestUserTimeoutEndsAWriteThatNobodyReads(t *testing.T) {
	t.Parallel()
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		t.Parallel()
		raw, err := k.Conn.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, raw.Control(func(fd uintptr) {
			require.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 1000))
		}))
		require.ErrorIs(t, testnet.Do(t, func() error { return flood(k, new(testnet.Stream)) }), syscall.ETIMEDOUT)
	})
}

// rawReader reads inside RawConn.Read, as gRPC does.
type rawReader struct{ syscall.RawConn }

func (r rawReader) Read(p []byte) (n int, err error) {
	failed := r.RawConn.Read(func(fd uintptr) bool {
		n, err = syscall.Read(int(fd), p)
		return !errors.Is(err, syscall.EAGAIN)
	})
	if err = errors.Join(failed, err); n == 0 && err == nil {
		err = io.EOF
	}
	return max(n, 0), err
}

func rawEcho(c net.Conn) {
	defer c.Close()
	raw, err := c.(syscall.Conn).SyscallConn()
	if err == nil {
		_, err = io.Copy(struct{ io.Writer }{c}, rawReader{raw})
	}
	if err != nil {
		panic(err)
	}
}

func TestRawReaderOutOfDescriptors(t *testing.T) {
	onMovedLinks(t, func(t *testing.T, connect func() link) {
		for _, readsFirst := range []bool{false, true} {
			k := connect()
			if !readsFirst {
				k.peer.do("exhaust", 0)
			}
			k.peer.do("raw-echo")
			for i, size := range []int{100, 100_000, 1, 100} {
				require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(k, uint32(i), size) }))
				time.Sleep(30 * time.Millisecond)
				k.peer.do("exhaust", 0) // also of those that the library has let go
			}
			require.NoError(t, k.CloseWrite())
			k.whole(t, 0)
		}
	})
}
