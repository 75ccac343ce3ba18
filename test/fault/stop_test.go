//go:build linux

package fault

import (
	"context"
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

// The kernel completes TCP's handshake for a stopped listener, so a dial that
// may use TCP succeeds, and what it gave up on never reaches Accept.
func TestDialStoppedListener(t *testing.T) {
	t.Parallel()
	testenv.Transports(t, func(t *testing.T, network string) {
		for _, known := range []bool{false, true} {
			server := start(t)
			address := server.serve(testnet.Auto, testnet.AnyPort(t, network))
			if known {
				_, err := visit(network, address)
				require.NoError(t, err)
			}
			before := number(server.do("accepted"))
			server.Stop()
			c := testnet.Dial(t, testnet.Hasty, address)
			require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Send(c, 100, 100) }))
			server.Continue()
			require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Receive(c, 100, 100) }))

			testenv.Eventually(t, func() error { _, err := visit(network, address); return err })
			require.Equal(t, before+2, number(server.do("accepted")))
		}
	})
}

func TestFastOnlyDialToStoppedListenerKeepsItsDeadline(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		server := start(t)
		address := server.serve(network, testnet.AnyPort(t, network))
		for range 2 { // as a stranger, and then as a known dialer
			server.Stop()
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			var c net.Conn
			err := testnet.Do(t, func() (err error) { c, err = testnet.DialContext(ctx, network, address); return err })
			cancel()
			server.Continue()
			if err == nil {
				require.NoError(t, testnet.Do(t, func() error { return errors.Join(testnet.RoundTrip(c, 1, 10), c.Close()) }))
			} else {
				require.ErrorIs(t, err, context.DeadlineExceeded)
				require.True(t, os.IsTimeout(err))
			}
			_, err = visit(network, address)
			require.NoError(t, err)
		}
	})
}

func TestStoppedDialerDelaysNoOther(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		address := startOn(t, network).serve(network, testnet.AnyPort(t, network))
		for range rounds(10) {
			p := startOn(t, network)
			p.do("churn", network, address)
			for range 3 {
				moment()
				p.Stop()
				require.NoError(t, testnet.Do(t, func() error { _, err := visit(network, address); return err }))
				p.Continue()
			}
			p.do("visit", network, address)
			p.Release()
		}
	})
}

// Deadlines and Close need no help from the peer, and the peer later gets
// exactly what Write counted.
func TestStoppedReader(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.Stop()
		var out testnet.Stream
		require.NoError(t, testnet.Do(t, func() error { return out.Send(k, 1000, 1000) }))
		require.NoError(t, k.SetDeadline(time.Now().Add(testenv.Scale(100*time.Millisecond, time.Second))))
		// Small writes: an uncopied one that a stopped peer cannot give back ends in a reset.
		require.ErrorIs(t, testnet.Do(t, func() error { return out.Send(k, 1<<30, 1000) }), os.ErrDeadlineExceeded)
		require.ErrorIs(t, testnet.Do(t, func() error { return new(testnet.Stream).Drain(k) }), os.ErrDeadlineExceeded)
		require.NoError(t, testnet.Do(t, k.Close))
		k.peer.Continue()
		require.Equal(t, fmt.Sprint(out.Offset), k.peer.do("drain"))
	})
}

func TestStopAndContinueInTransfer(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.do("echo")
		var out, in testnet.Stream
		reader := testnet.Go(func() error { return in.Drain(k) })
		writer := testnet.Go(func() error { return flood(k, &out) })
		for range rounds(20) {
			moment()
			k.peer.Stop()
			moment()
			k.peer.Continue()
		}
		require.NoError(t, k.SetWriteDeadline(time.Now()))
		require.ErrorIs(t, writer.Wait(t), os.ErrDeadlineExceeded)
		require.NoError(t, k.CloseWrite())
		require.Equal(t, io.EOF, reader.Wait(t))
		require.Equal(t, out.Offset, in.Offset)
	})
}

// The writer is gone altogether before the stopped reader runs again.
func TestStoppedReaderOutlivesWriter(t *testing.T) {
	t.Parallel()
	testenv.AllTransports(t, func(t *testing.T, network string) {
		reader, writer := startOn(t, network), startOn(t, network)
		writer.do("dial", network, reader.do("listen", network, testnet.AnyPort(t, network)))
		reader.do("accept")
		reader.Stop()
		writer.Send("send-and-exit", 3000, true)
		require.NoError(t, writer.Wait())
		reader.Continue()
		require.Equal(t, "3000", reader.do("drain"))
	})
}

func TestPollWakesForTheBytesOfAStoppedWriter(t *testing.T) {
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		at := fresh
		if testenv.Anchored(network) {
			at = moved
		}
		// The bytes may have gone back to the socket before their writer stops.
		testenv.Eventually(t, func() error {
			k := newLink(t, network, "dialer", at)
			var in testnet.Stream
			k.peer.Send("send", 10)
			require.NoError(t, testnet.Do(t, func() error { return in.Receive(k, 10, 10) }))
			k.peer.Line()
			k.peer.do("send", 3000)
			k.peer.Stop()
			before := sdpnet.InfoOf(k.Conn).Paths.TCP.Received
			for range 3 {
				require.NoError(t, testnet.Do(t, func() error { return errors.Join(pollInControl(k.Conn), in.Receive(k, 1000, 1000)) }))
			}
			byTCP := sdpnet.InfoOf(k.Conn).Paths.TCP.Received - before
			k.peer.Continue()
			k.peer.do("send", 500)
			k.peer.do("close")
			require.Equal(t, io.EOF, testnet.Do(t, func() error { return in.Drain(k) }))
			require.EqualValues(t, 3510, in.Offset)
			if at == moved && byTCP > 0 {
				return errors.New("no bytes stay on the link")
			}
			return nil
		})
	})
}

func pollInControl(c net.Conn) error {
	raw, err := c.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) {
		for n := 0; n <= 0; {
			n, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
		}
	})
}

func TestKillWhileStopped(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		k.peer.do("flood")
		moment()
		k.peer.Stop()
		var in testnet.Stream
		reader := testnet.Go(func() error { return in.Drain(k) }).Blocked(t)
		k.peer.Kill()
		requireEnded(t, reader.Wait(t))
		k.end(t, &in, k.flooded())
	})
}

// Keepalive asks whether the host lives, not whether the process runs.
func TestKeepAliveSparesStoppedPeer(t *testing.T) {
	onLinks(t, func(t *testing.T, connect func() link) {
		k := connect()
		t.Parallel()
		k.peer.do("echo")
		require.NoError(t, k.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))
		k.peer.Stop()
		time.Sleep(2500 * time.Millisecond)
		k.peer.Continue()
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(k, 1, 100) }))
	})
}
