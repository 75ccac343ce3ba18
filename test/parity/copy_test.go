//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A copy into a socket waits while another goroutine is blocked writing there.
// That wait must not hold up Close.
func TestCloseWhileCopyWaitsForBusySocket(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		sink, far := testnet.Pair(t, "tcp")
		other := testnet.Go(func() error { _, err := sink.Write(zeros); return err })
		require.NoError(t, readError(t, far))
		write(t, b, "stuck")
		copying := testnet.Go(func() error { _, err := a.WriteTo(sink); return err }).Blocked(t)
		require.NoError(t, testnet.Do(t, a.Close))
		require.NoError(t, sink.Close())
		require.ErrorIs(t, errors.Join(copying.Wait(t), other.Wait(t)), net.ErrClosed)
	})
}

// Nor may a copy that waits for the connection hold up the other party.
func TestWaitingCopyLeavesSocketFree(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		socket, far := testnet.Pair(t, "tcp")
		out := testnet.Go(func() error { _, err := a.WriteTo(socket); return err })
		write(t, b, "copied")
		expect(t, far, "copied")
		out.Blocked(t)
		works(t, socket, far)
		require.NoError(t, testnet.Do(t, socket.Close))
		require.NoError(t, a.Close())
		require.ErrorIs(t, out.Wait(t), net.ErrClosed)
	})
}

// A program must be able to tell which party of a copy failed.
func TestCopyErrorNamesTheOtherParty(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		path := filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(path, []byte("data"), 0o600))
		f, err := os.Open(path)
		require.NoError(t, err)
		defer f.Close()
		write(t, b, "data")
		_, err = a.WriteTo(f)
		require.ErrorIs(t, err, syscall.EBADF)
		require.ErrorContains(t, err, path)

		socket, far := testnet.Pair(t, "tcp")
		require.NoError(t, abort(far))
		go func() { _ = flood(b, new(testnet.Stream)) }()
		err = testnet.Do(t, func() error { _, err := a.WriteTo(socket); return err })
		require.True(t, gone(err), "%v", err)
		require.ErrorContains(t, err, fmt.Sprint(socket.LocalAddr(), "->", socket.RemoteAddr()))
	})
}

// A reset of the source must not pass for its end.
func TestCopyReportsResetSource(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		source, far := testnet.Pair(t, "tcp")
		copying := testnet.Go(func() error { _, err := io.Copy(a, source); return err })
		write(t, far, "data")
		expect(t, b, "data")
		require.NoError(t, abort(far))
		require.ErrorIs(t, copying.Wait(t), syscall.ECONNRESET)
		works(t, a, b)
	})
}

func TestCopyFromAndToFiles(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		size := testenv.Scale(3<<20, 300<<10) + 17
		data := testnet.Stream{}.Peek(size)
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "in"), data, 0o600))
		in, err := os.Open(filepath.Join(dir, "in"))
		require.NoError(t, err)
		defer in.Close()
		out, err := os.Create(filepath.Join(dir, "out"))
		require.NoError(t, err)
		defer out.Close()

		var received int64
		receiver := testnet.Go(func() (err error) { received, err = io.Copy(out, b); return err })

		// A limit is kept to the byte, and leaves the file's offset there.
		limited := &io.LimitedReader{R: in, N: 100_001}
		n, err := a.ReadFrom(limited)
		require.NoError(t, err)
		require.EqualValues(t, 100_001, n)
		require.Zero(t, limited.N)
		offset, err := in.Seek(0, io.SeekCurrent)
		require.NoError(t, err)
		require.Equal(t, n, offset)

		n, err = io.Copy(a, in)
		require.NoError(t, err)
		require.EqualValues(t, size-100_001, n)
		require.NoError(t, a.CloseWrite())
		require.NoError(t, receiver.Wait(t))
		require.EqualValues(t, size, received)
		copied, err := os.ReadFile(out.Name())
		require.NoError(t, err)
		require.True(t, string(data) == string(copied), "the copy differs")
	})
}

// A proxy's io.Copy splices between TCP and Unix sockets. It must find the
// stream, not a descriptor, when one side is on a fast path.
func TestCopyBetweenKindsOfConnection(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, other := range []string{network, "tcp", "unix"} {
			client, front := testnet.Pair(t, network)
			var back, server net.Conn
			if other == "unix" {
				l, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
				require.NoError(t, err)
				back, err = net.Dial("unix", l.Addr().String())
				require.NoError(t, err)
				server, err = l.Accept()
				require.NoError(t, errors.Join(err, l.Close()))
			} else {
				back, server = testnet.Pair(t, other)
			}
			go testnet.Echo(server)
			forward := func(to, from net.Conn) *testnet.Call {
				return testnet.Go(func() error {
					_, err := io.Copy(to, from)
					return errors.Join(err, to.(interface{ CloseWrite() error }).CloseWrite())
				})
			}
			up, down := forward(back, front), forward(front, back)
			for _, n := range []int{1, testenv.Scale(4<<20, 256<<10), 1} {
				require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(client, 3, n) }), other)
			}
			require.NoError(t, client.CloseWrite())
			require.Equal(t, io.EOF, readError(t, client))
			require.NoError(t, errors.Join(up.Wait(t), down.Wait(t), back.Close()))
		}
	})
}

// The other party of ReadFrom or WriteTo may block for ever, or use the
// connection itself. TCP holds no lock while it runs.
func TestCopyHoldsNoLockWhileTheOtherPartyBlocks(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		source, feed := io.Pipe()
		copyIn := testnet.Go(func() error { _, err := a.ReadFrom(source); return err }).Blocked(t)
		works(t, a, b)
		_, err := feed.Write([]byte("fed"))
		require.NoError(t, err)
		expect(t, b, "fed") // without waiting for a full buffer

		drain, sink := io.Pipe()
		copyOut := testnet.Go(func() error { _, err := a.WriteTo(sink); return err })
		write(t, b, "held")
		expect(t, drain, "h")
		works(t, a, b)
		var out testnet.Stream
		require.NoError(t, testnet.Do(t, func() error { return out.Send(b, testenv.Scale(1<<20, 32<<10), 4096) }))

		require.NoError(t, testnet.Do(t, a.CloseWrite))
		require.NoError(t, testnet.Do(t, a.Close))
		expect(t, drain, "eld") // the bytes lent to the writer outlive the connection
		require.ErrorIs(t, copyOut.Wait(t), net.ErrClosed)
		_, err = feed.Write([]byte("late"))
		require.NoError(t, err)
		require.ErrorIs(t, copyIn.Wait(t), net.ErrClosed)
	})
}

func TestCopyToItself(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		echo := testnet.Go(func() error { _, err := io.Copy(b, b); return err })
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(a, 1, testenv.Scale(16<<20, 1<<20)) }))
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(a, 2, 1) }))
		require.NoError(t, a.CloseWrite())
		require.NoError(t, echo.Wait(t))
	})
}
