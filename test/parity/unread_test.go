//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// epollReader waits in an epoll set of its own before each Read, as servers do that
// keep no goroutine for an idle connection. Its caller reads all that there is.
type epollReader struct {
	net.Conn
	set int
}

func newEpollReader(t *testing.T, c net.Conn, events uint32) epollReader {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(set) })
	require.NoError(t, inControl(rawOf(t, c), func(fd int) {
		require.NoError(t, unix.EpollCtl(set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events}))
	}))
	return epollReader{c, set}
}

func (e epollReader) Read(p []byte) (int, error) {
	for {
		switch n, err := unix.EpollWait(e.set, make([]unix.EpollEvent, 1), int(testenv.Patience().Milliseconds()/2)); {
		case n == 1:
			return e.Conn.Read(p)
		case !errors.Is(err, unix.EINTR):
			return 0, errors.Join(errors.New("epoll does not wake"), err)
		}
	}
}

func TestServerWaitsInItsOwnEpoll(t *testing.T) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		onStages(t, network, func(t *testing.T, connect func(*testing.T) (a, b sdpnet.Conn)) {
			for _, events := range []uint32{unix.EPOLLIN, unix.EPOLLIN, unix.EPOLLIN | unix.EPOLLET, unix.EPOLLIN | unix.EPOLLET} {
				client, server := connect(t)
				reader := newEpollReader(t, server, events)
				served := testnet.Go(func() error {
					defer server.Close()
					_, err := io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{reader})
					return err
				})
				err := testnet.Do(t, func() (err error) {
					for i := 0; i < testenv.Scale(300, 40) && err == nil; i++ {
						err = testnet.RoundTrip(client, uint32(i), 100)
					}
					return errors.Join(err, client.CloseWrite())
				})
				require.NoError(t, errors.Join(served.Wait(t), err))
				require.Equal(t, sdpnet.TCP, sdpnet.InfoOf(server).Receiving, "epoll would wake late for bytes on the link")
			}
		})
	})
}

// handovers give a connection's socket to an heir, and close the connection.
var handovers = map[string]func(c net.Conn) (*os.File, error){
	"File": func(c net.Conn) (*os.File, error) {
		file, err := fileOf(c)
		if err != nil {
			return nil, err
		}
		return file, c.Close()
	},
	"dup": func(c net.Conn) (file *os.File, err error) {
		raw, err := c.(syscall.Conn).SyscallConn()
		if err == nil {
			err = inControl(raw, func(fd int) {
				file = os.NewFile(uintptr(must(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))), "heir")
			})
		}
		if err != nil {
			return nil, err
		}
		return file, c.Close()
	},
}

func onHandoversOfConnections(t *testing.T, f func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error))) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		for name, handOn := range handovers {
			for _, side := range []string{"dialed", "accepted"} {
				t.Run(name+" "+side, func(t *testing.T) {
					a, b := testnet.Pair(t, network)
					if side == "accepted" {
						a, b = b, a
					}
					f(t, network, a, b, func() (heir net.Conn, err error) {
						var file *os.File
						if err := testnet.Do(t, func() (err error) { file, err = handOn(a); return err }); err != nil {
							return nil, err
						}
						defer file.Close()
						heir, err = net.FileConn(file)
						require.NoError(t, err)
						t.Cleanup(func() { heir.Close() })
						return heir, nil
					})
				})
			}
		}
	})
}

// leaveUnread has b send a request of which a reads only the start, and returns a's
// place in it. On an anchored network, that request has come by the link.
func leaveUnread(t *testing.T, network string, a, b sdpnet.Conn) (out, in testnet.Stream) {
	t.Helper()
	testenv.Eventually(t, func() error {
		require.NoError(t, in.Receive(a, int(out.Offset-in.Offset), 1000))
		before := sdpnet.InfoOf(a).Paths.TCP.Received
		require.NoError(t, errors.Join(out.Send(b, 1000, 1000), in.Receive(a, 10, 10)))
		if network != "tcp" && sdpnet.InfoOf(a).Paths.TCP.Received != before {
			return errors.New("no request takes the link")
		}
		return nil
	})
	return out, in
}

func TestHeirGetsAnUnreadRequest(t *testing.T) {
	onHandoversOfConnections(t, func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error)) {
		out, in := leaveUnread(t, network, a, b)
		heir, err := handOn()
		require.NoError(t, err)
		require.NoError(t, testnet.Do(t, func() error { return errors.Join(out.Send(b, 500, 100), in.Receive(heir, 1490, 1000)) }))
		works(t, heir, b)
		require.NoError(t, b.Close())
		require.Equal(t, io.EOF, readError(t, heir))
	})
}

func TestHeirGetsABacklog(t *testing.T) {
	onHandoversOfConnections(t, func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error)) {
		out, in := leaveUnread(t, network, a, b)
		size := testenv.Scale(1<<20, 40_000) // on RDMA that many Writes leave the link too
		require.NoError(t, testnet.Do(t, func() error { return out.Send(b, size, 1000) }))
		heir, err := handOn()
		require.NoError(t, err)
		require.NoError(t, testnet.Do(t, func() error { return in.Receive(heir, int(out.Offset-in.Offset), 10_000) }))
		works(t, heir, b)
	})
}

func TestHeirOfAReaderThatKeepsFallingBehind(t *testing.T) {
	onHandoversOfConnections(t, func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error)) {
		var out, in testnet.Stream
		writer := testnet.Go(func() error { return flood(b, &out) })
		for range 10 {
			require.NoError(t, testnet.Do(t, func() error { return in.Receive(a, testenv.Scale(2<<20, 64<<10), 16<<10) }))
			time.Sleep(5 * time.Millisecond)
		}
		heir, err := handOn()
		require.NoError(t, err)
		require.NoError(t, b.SetWriteDeadline(longAgo))
		require.ErrorIs(t, writer.Wait(t), os.ErrDeadlineExceeded)
		require.NoError(t, b.Close())
		require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(heir) }))
		require.Equal(t, out, in)
	})
}

// wholeOrError reads to the end of a stream. Bytes that cannot leave the link may cost
// an error, which on TCP they never do. They never cost a hang, or a false end.
func wholeOrError(t *testing.T, network string, r io.Reader, in testnet.Stream, sent func() int64) {
	t.Helper()
	err := testnet.Do(t, func() error { return in.Drain(r) })
	if network != "tcp" && errors.Is(err, syscall.ECONNRESET) {
		return
	}
	require.Equal(t, io.EOF, err)
	require.Equal(t, sent(), in.Offset, "a clean EOF, though bytes were lost")
}

func TestHandoverWhileThePeerWrites(t *testing.T) {
	onHandoversOfConnections(t, func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error)) {
		var out, in testnet.Stream
		handed := make(chan struct{})
		writer := testnet.Go(func() error {
			defer b.Close()
			for {
				select {
				case <-handed:
					return out.Send(b, 1000, 100)
				case <-time.After(testenv.Scale(200*time.Microsecond, 20*time.Millisecond)):
				}
				if err := out.Send(b, 100, 100); err != nil {
					return err
				}
			}
		})
		require.NoError(t, testnet.Do(t, func() error { return in.Receive(a, 450, 100) }))
		heir, err := handOn()
		if close(handed); err != nil {
			require.NotEqual(t, "tcp", network)
			heir = a
		}
		wholeOrError(t, network, heir, in, func() int64 { require.NoError(t, writer.Wait(t)); return out.Offset })
	})
}

func TestHandoverAfterThePeersFIN(t *testing.T) {
	onHandoversOfConnections(t, func(t *testing.T, network string, a, b sdpnet.Conn, handOn func() (net.Conn, error)) {
		out, in := leaveUnread(t, network, a, b)
		require.NoError(t, b.CloseWrite())
		if heir, err := handOn(); err == nil {
			wholeOrError(t, network, heir, in, func() int64 { return out.Offset })
			return
		}
		require.NotEqual(t, "tcp", network)
		require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(a) }), "a refusal leaves the connection whole")
		require.Equal(t, out, in)
	})
}

func TestReadInsideControlAfterThePeersFIN(t *testing.T) {
	onAnchoredPairs(t, func(t *testing.T, network string, a, b sdpnet.Conn) {
		out, in := leaveUnread(t, network, a, b)
		require.NoError(t, b.CloseWrite())
		require.NoError(t, inControl(rawOf(t, a), func(fd int) {
			require.NotZero(t, poll(fd, unix.POLLRDHUP, testenv.Patience()))
		}), "a Control that reads nothing")
		err := testnet.Do(t, func() error { return in.Drain(controlIO{rawOf(t, a)}) })
		if network != "tcp" && !errors.Is(err, io.EOF) {
			require.ErrorContains(t, err, "read them first")
			err = testnet.Do(t, func() error { return in.Drain(a) })
		}
		require.Equal(t, io.EOF, err)
		require.Equal(t, out, in, "a clean EOF, though bytes were lost")
	})
}

// controlIO reads and writes inside Control, and waits there in poll.
type controlIO struct{ raw syscall.RawConn }

func (c controlIO) call(events int16, f func(fd int) (int, error)) (n int, err error) {
	failed := inControl(c.raw, func(fd int) {
		for n, err = f(fd); errors.Is(err, unix.EAGAIN); n, err = f(fd) {
			if poll(fd, events, testenv.Patience()/2) == 0 {
				err = fmt.Errorf("%w: poll does not wake", testnet.ErrCorrupt)
				return
			}
		}
	})
	return max(n, 0), errors.Join(failed, err)
}

func (c controlIO) Read(p []byte) (int, error) {
	n, err := c.call(unix.POLLIN, func(fd int) (int, error) { return unix.Read(fd, p) })
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (c controlIO) Write(p []byte) (n int, err error) {
	for k := 0; n < len(p) && err == nil; n += k {
		k, err = c.call(unix.POLLOUT, func(fd int) (int, error) { return unix.Write(fd, p[n:]) })
	}
	return n, err
}
