//go:build linux

package fault

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// end reads k to its end, and checks that against the bytes that the dead
// peer's Writes took. Only a direct RDMA connection may lose some, and must then say so.
func (k link) end(t *testing.T, in *testnet.Stream, written int64) {
	t.Helper()
	err := testnet.Do(t, func() error { return in.Drain(k) })
	if k.network == "rdma" && errors.Is(err, syscall.ECONNRESET) {
		return
	}
	require.Equal(t, io.EOF, err)
	require.GreaterOrEqual(t, in.Offset, written, "a clean EOF, though bytes were lost")
}

func (k link) flooded() int64 {
	var b [8]byte
	_, _ = k.count.ReadAt(b[:], 0) // it is empty before the first Write
	return int64(binary.LittleEndian.Uint64(b[:]))
}

func TestWriteCloseExitLosesNothing(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		for _, n := range testenv.Scale([]int{0, 1, 70_000, 1 << 20}, []int{1, 300_000}) {
			k := connect()
			k.peer.Send("send-and-exit", n, true)
			require.NoError(t, k.peer.Wait())
			var in testnet.Stream
			require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(k) }))
			require.EqualValues(t, n, in.Offset)
		}
	})
}

func TestExitWithoutClose(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.Send("send-and-exit", 300_000, false)
		require.NoError(t, k.peer.Wait())
		k.end(t, new(testnet.Stream), 300_000)
	})
}

func TestDialWriteExitBeforeAccept(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l, p := testnet.Listen(t, network), startOn(t, network)
		p.do("dial", network, l.Addr())
		p.Send("send-and-exit", 300_000, true)
		require.NoError(t, p.Wait())
		c, in := testnet.Accept(t, l), new(testnet.Stream)
		require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(c) }))
		require.EqualValues(t, 300_000, in.Offset)
	})
}

func TestKillWriterInTransfer(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		for i := range rounds(10) {
			k := connect()
			k.peer.do("flood")
			var in testnet.Stream
			reader := testnet.Go(func() error {
				if i%3 == 2 {
					return nil // the writer dies blocked
				}
				return in.Drain(k)
			})
			moment()
			k.peer.Kill()
			if err := reader.Wait(t); err != nil {
				requireEnded(t, err)
			}
			k.end(t, &in, k.flooded())
			requireEnded(t, testnet.Do(t, func() error { return flood(k, new(testnet.Stream)) }))
			require.NoError(t, testnet.Do(t, k.Close))
		}
	})
}

func TestKillReaderWakesBlockedCalls(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		reader := testnet.Go(func() error { return new(testnet.Stream).Drain(k) })
		writer := testnet.Go(func() error { return flood(k, new(testnet.Stream)) }).Blocked(t)
		k.peer.Kill()
		requireEnded(t, reader.Wait(t))
		requireEnded(t, writer.Wait(t))
	})
}

func TestKillEchoInTransfer(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		for range rounds(10) {
			k := connect()
			k.peer.do("echo")
			reader := testnet.Go(func() error { return new(testnet.Stream).Drain(k) })
			writer := testnet.Go(func() error { return flood(k, new(testnet.Stream)) })
			moment()
			k.peer.Kill()
			requireEnded(t, reader.Wait(t))
			requireEnded(t, writer.Wait(t))
		}
	})
}

func TestKillInClose(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		for i := range rounds(10) {
			k := connect()
			k.peer.do("send", 200_000)
			k.peer.Send("close")
			if i%2 == 0 {
				k.peer.Kill()
				k.end(t, new(testnet.Stream), 200_000)
				continue
			}
			closing := testnet.Go(k.Close)
			k.peer.Kill()
			require.NoError(t, closing.Wait(t))
		}
	})
}

func TestKillWithChildThatLivesOn(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.do("send", 1000)
		k.peer.do("spawn")
		k.peer.do("pid") // the child has started
		k.peer.Kill()
		k.end(t, new(testnet.Stream), 1000)
		require.NotEqual(t, fmt.Sprint(k.peer.PID()), k.peer.do("pid"), "the child still answers")
	})
}

// Dialers die at every stage of the handshake. The listener reports none of
// it, goes on serving, and keeps nothing of theirs.
func TestKillDialerInHandshake(t *testing.T) {
	t.Parallel()
	testenv.AllTransports(t, func(t *testing.T, network string) {
		t.Parallel()
		server := startOn(t, network)
		address := server.serve(network, testnet.AnyPort(t, network))
		before := server.baseline(network, address)
		for range rounds(30) {
			p := startOn(t, network)
			p.do("churn", network, address)
			moment()
			p.Release()
		}
		last := startOn(t, network)
		last.do("visit", network, address)
		last.Release()
		server.returnsTo(before)
	})
}

// The listener dies at every stage of the handshake and starts again on its
// port. Dials meanwhile fail in TCP's ways, and then reach the new one.
func TestKillAndRestartListener(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		address := testnet.OwnPort(t, network)
		for range rounds(20) {
			server := startOn(t, network)
			address = server.serve(network, address)
			_, err := visit(network, address)
			require.NoError(t, err, "the first dial after a restart")

			dialer := testnet.Go(func() error {
				for {
					if _, err := visit(network, address); err != nil {
						return err
					}
				}
			})
			moment()
			server.Release()
			if err := dialer.Wait(t); !errors.Is(err, syscall.ECONNREFUSED) {
				requireEnded(t, err)
			}
			_, err = visit(network, address)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
		}
	})
}

func TestKillListenerResetsTheUnaccepted(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		server := startOn(t, network)
		c := testnet.Dial(t, network, server.do("listen", network, testnet.AnyPort(t, network)))
		require.NoError(t, new(testnet.Stream).Send(c, 10, 10))
		server.Kill()
		requireEnded(t, testnet.Do(t, func() error { return new(testnet.Stream).Drain(c) }))
	})
}

// A successor takes the port while its predecessor still serves old connections.
func TestRestartBesideDrainingPredecessor(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		old, successor := start(t), start(t)
		address := old.serve(testnet.Auto, testnet.OwnPort(t, network))
		draining := testnet.Dial(t, network, address)
		require.NoError(t, testnet.RoundTrip(draining, 1, 10))
		old.do("close-listener")

		successor.serve(testnet.Auto, address)
		_, err := visit(testnet.Auto, address)
		require.NoError(t, err)
		require.Equal(t, "1", successor.do("accepted"))
		require.NoError(t, testnet.RoundTrip(draining, 2, 100_000))

		old.Kill()
		testenv.Eventually(t, func() error { _, err := visit(network, address); return err })
	})
}

// A restart that hands the socket to the successor refuses no dial.
func TestRestartByInheritedSocket(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		l, err := testnet.ListenAt(testnet.Auto, testnet.AnyPort(t, network))
		require.NoError(t, err)
		defer l.Close()
		go testnet.ServeEcho(l)
		address := l.Addr().String()
		draining := testnet.Dial(t, network, address)
		require.NoError(t, testnet.RoundTrip(draining, 1, 10))

		successor := startAs(t, testenv.Spec{Files: inheritable(t, l)})
		successor.do("inherit")
		successor.do("serve")
		require.NoError(t, testnet.Do(t, l.Close))
		_, err = visit(testnet.Auto, address)
		require.NoError(t, err)
		require.Equal(t, "1", successor.do("accepted"))
		require.NoError(t, testnet.RoundTrip(draining, 2, 100_000))
		require.NoError(t, draining.Close())
		testenv.Eventually(t, func() error { _, err := visit(network, address); return err })
	})
}

// inheritable returns l's socket in the form of Spec.Files.
func inheritable(t *testing.T, l net.Listener) []*os.File {
	t.Helper()
	f, err := l.(interface{ File() (*os.File, error) }).File()
	require.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	return []*os.File{f}
}
