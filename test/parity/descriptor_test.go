//go:build linux

package parity

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func rawOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	return raw
}

// descriptorIO reads and writes through the descriptor, as gRPC and splice do.
type descriptorIO struct{ raw syscall.RawConn }

func (d descriptorIO) Read(p []byte) (n int, err error) {
	waitErr := d.raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), p)
		return !errors.Is(err, unix.EAGAIN)
	})
	if err = errors.Join(waitErr, err); n == 0 && err == nil {
		err = io.EOF
	}
	return max(n, 0), err
}

func (d descriptorIO) Write(p []byte) (n int, err error) {
	waitErr := d.raw.Write(func(fd uintptr) bool {
		for k := 0; n < len(p); n += k {
			if k, err = unix.Write(int(fd), p[n:]); err != nil {
				break
			}
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return n, errors.Join(waitErr, err)
}

// peek is the probe of a connection pool.
func peek(t *testing.T, c net.Conn) (n int, err error) {
	t.Helper()
	require.NoError(t, rawOf(t, c).Read(func(fd uintptr) bool {
		n, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		return true
	}))
	return n, err
}

func onAnchoredPairs(t *testing.T, f func(t *testing.T, network string, a, b sdpnet.Conn)) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		t.Run("dialed", func(t *testing.T) {
			a, b := testnet.Pair(t, network)
			f(t, network, a, b)
		})
		t.Run("accepted", func(t *testing.T) {
			b, a := testnet.Pair(t, network)
			f(t, network, a, b)
		})
	})
}

func TestReadsThroughTheDescriptorStayOnTheFastPath(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, network string, a, b sdpnet.Conn) {
		before := testnet.FastBytes(a)
		var out, in testnet.Stream
		size := testenv.Scale(1<<20, 200<<10)
		// These do not fill the link, so a reader that is held up for a moment keeps it.
		require.NoError(t, testnet.Do(t, func() error {
			return errors.Join(out.Send(b, 5000, 5000),
				in.Receive(descriptorIO{rawOf(t, a)}, 1000, 7), in.Receive(a, 1000, 100), in.Receive(descriptorIO{rawOf(t, a)}, 2000, 1000))
		}))
		sent := testnet.Go(func() error { return errors.Join(out.Send(b, size-5000, 10_000), b.Close()) })
		require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(descriptorIO{rawOf(t, a)}) }))
		require.NoError(t, sent.Wait(t))
		require.EqualValues(t, size, in.Offset)
		if network != "tcp" {
			require.Greater(t, testnet.FastBytes(a)-before, uint64(2000), "only the first bytes took the link")
		}
	})
}

func TestDescriptorIsReadWhileTheStreamMoves(t *testing.T) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		defer testenv.SetMoves(testenv.Ordinary)()
		l := testnet.Listen(t, network)
		a := testnet.Dial(t, network, l.Addr().String())
		b := testnet.Accept(t, l)
		go func() { _, _ = io.Copy(struct{ io.Writer }{b}, descriptorIO{rawOf(t, b)}) }()
		both := struct {
			io.Reader
			io.Writer
		}{descriptorIO{rawOf(t, a)}, a}
		testenv.Eventually(t, func() error {
			require.NoError(t, testnet.RoundTrip(both, 1, 100_000))
			if info := sdpnet.InfoOf(a); info.Receiving.String() != testenv.TransportOf(network) {
				return errors.New("the stream has not moved")
			}
			return nil
		})
		require.NoError(t, testnet.RoundTrip(both, 2, 100_000))
	})
}

func TestProbeSeesWhatTheStreamHolds(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, _ string, a, b sdpnet.Conn) {
		_, err := peek(t, a)
		require.ErrorIs(t, err, unix.EAGAIN)
		write(t, b, "last")
		require.NoError(t, b.Close())
		await := func(want int) {
			testenv.Eventually(t, func() error {
				n, err := peek(t, a)
				require.True(t, err != nil || n == want, "the probe gave %d", n)
				return err
			})
		}
		await(1)
		expect(t, a, "last")
		await(0)
	})
}

func TestResetShowsThroughTheDescriptor(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, _ string, a, b sdpnet.Conn) {
		require.NoError(t, abort(b))
		require.ErrorIs(t, testnet.Do(t, func() error { _, err := io.ReadAll(descriptorIO{rawOf(t, a)}); return err }), unix.ECONNRESET)
	})
}

func TestWritesThroughTheDescriptorKeepTheirPlace(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, _ string, a, b sdpnet.Conn) {
		var out testnet.Stream
		sent := testnet.Go(func() (err error) {
			for range 3 {
				err = errors.Join(err, out.Send(a, 100_000, 9000), out.Send(descriptorIO{rawOf(t, a)}, 100_000, 9000))
			}
			return errors.Join(err, a.CloseWrite())
		})
		drained(t, b, testnet.Stream{Offset: 600_000})
		require.NoError(t, sent.Wait(t))
		require.Equal(t, sdpnet.TCP, sdpnet.InfoOf(a).Sending)
	})
}

func TestControlReachesTheSocket(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, network string, a, b sdpnet.Conn) {
		control := func(f func(fd int) error) {
			require.NoError(t, rawOf(t, a).Control(func(fd uintptr) { require.NoError(t, f(int(fd))) }))
		}
		require.NoError(t, a.SetNoDelay(false))
		control(func(fd int) error {
			noDelay, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY)
			require.Zero(t, noDelay)
			return errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 20_000))
		})
		works(t, a, b)
		require.Equal(t, testenv.TransportOf(network), sdpnet.InfoOf(a).Sending.String())

		write(t, a, "one ")
		control(func(fd int) error { _, err := unix.Write(fd, []byte("two ")); return err })
		write(t, a, "three")
		control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
		expect(t, b, "one two three")
		require.Equal(t, io.EOF, readError(t, b))
	})
}

func TestShutdownThroughControlEndsTheStream(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, _ string, a, b sdpnet.Conn) {
		write(t, a, "last")
		require.NoError(t, rawOf(t, a).Control(func(fd uintptr) { require.NoError(t, unix.Shutdown(int(fd), unix.SHUT_WR)) }))
		expect(t, b, "last")
		require.Equal(t, io.EOF, readError(t, b))
	})
}

func fileOf(c net.Conn) (*os.File, error) { return c.(interface{ File() (*os.File, error) }).File() }

func heirOf(t *testing.T, c net.Conn) net.Conn {
	t.Helper()
	f, err := fileOf(c)
	require.NoError(t, err)
	defer f.Close()
	heir, err := net.FileConn(f)
	require.NoError(t, err)
	t.Cleanup(func() { heir.Close() })
	require.NoError(t, c.Close())
	return heir
}

func TestFileIsTheRestOfTheStream(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, _ string, a, b sdpnet.Conn) {
		require.NoError(t, testnet.Do(t, func() error {
			go func() { _, _ = b.Write(make([]byte, 1000)) }()
			_, err := io.ReadFull(a, make([]byte, 1000))
			return err
		}))
		write(t, a, "before ")
		heir := heirOf(t, a)
		write(t, heir, "after")
		expect(t, b, "before after")
		for range 20 {
			works(t, heir, b)
		}
		require.NoError(t, heir.Close())
		require.Equal(t, io.EOF, readError(t, b))
	})
}

func TestFileRightAfterAccept(t *testing.T) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		defer testenv.SetMoves(testenv.Ordinary)()
		l := testnet.Listen(t, network)
		a := testnet.Dial(t, network, l.Addr().String())
		write(t, a, "request")
		heir := heirOf(t, testnet.Accept(t, l))
		expect(t, heir, "request")
		for range 20 {
			works(t, a, heir)
		}
	})
}
