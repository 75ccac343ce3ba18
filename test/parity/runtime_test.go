//go:build linux

package parity

import (
	"errors"
	"io"
	"net"
	"os"
	"reflect"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// Only the connection orders the accesses to turn. The race detector reports
// them if a Write does not happen before the Read that receives it.
func TestWriteHappensBeforeRead(t *testing.T) {
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		turn, rounds := 0, testenv.Scale(2000, 50)
		play := func(c net.Conn) *testnet.Call {
			return testnet.Go(func() error {
				buf := make([]byte, 1)
				for range rounds {
					if _, err := c.Read(buf); err != nil {
						return err
					}
					turn++
					if _, err := c.Write(buf); err != nil {
						return err
					}
				}
				return nil
			})
		}
		first, second := play(a), play(b)
		write(t, b, "x")
		require.NoError(t, errors.Join(first.Wait(t), second.Wait(t)))
		require.Equal(t, 2*rounds, turn)
	})
}

// collectUntil runs the garbage collector until call returns.
func collectUntil(t *testing.T, call *testnet.Call) error {
	t.Helper()
	testenv.Eventually(t, func() error {
		runtime.GC()
		select {
		case <-call.Done():
			return nil
		default:
			return errors.New("the garbage collector has not closed it")
		}
	})
	return call.Err()
}

func TestForgottenConnectionIsClosed(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		use := func(c net.Conn, err error) {
			require.NoError(t, err)
			require.NoError(t, c.SetDeadline(time.Now().Add(time.Hour))) // a timer must not keep it
			_, err = io.WriteString(c, "bye")
			require.NoError(t, err)
		}
		use(testnet.DialTo(network, l.Addr().String()))
		accepted := testnet.Accept(t, l)
		dialed := testnet.Dial(t, network, l.Addr().String())
		use(l.Accept())
		for _, c := range []net.Conn{accepted, dialed} {
			expect(t, c, "bye")
			require.Equal(t, io.EOF, collectUntil(t, goRead(c)))
		}
	})
}

func TestForgottenListenerIsClosed(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l, err := testnet.ListenAt(network, testnet.AnyPort(t, network))
		require.NoError(t, err)
		address := l.Addr().String()
		a, b, unaccepted := testnet.Dial(t, network, address), testnet.Accept(t, l), testnet.Dial(t, network, address)
		runtime.KeepAlive(l)
		require.ErrorIs(t, collectUntil(t, goRead(unaccepted)), syscall.ECONNRESET)
		works(t, a, b)
	})
}

// A blocked call is a reference, though nothing uses the connection after it.
func TestBlockedCallKeepsConnectionAlive(t *testing.T) {
	calls := map[string]func(c sdpnet.Conn) error{
		"Read":    func(c sdpnet.Conn) error { _, err := c.Read(make([]byte, 1)); return err },
		"WriteTo": func(c sdpnet.Conn) error { _, err := c.WriteTo(io.Discard); return err },
		"Write":   func(c sdpnet.Conn) error { _, err := c.Write(zeros); return err },
	}
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		for name, call := range calls {
			blocked := testnet.Go(func() error {
				c, err := testnet.DialTo(network, l.Addr().String())
				if err != nil {
					return err
				}
				return call(c)
			})
			peer := testnet.Accept(t, l)
			for range 3 {
				runtime.GC()
				blocked.Blocked(t)
			}
			require.NoError(t, abort(peer))
			require.True(t, gone(blocked.Wait(t)), name)
		}
	})
}

func TestSignalsInterruptNothing(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		go testnet.ServeEcho(l)
		work := testnet.Go(func() error {
			for id := range testenv.Scale[uint32](100, 5) {
				c, err := testnet.DialTo(network, l.Addr().String())
				if err != nil {
					return err
				}
				if err := errors.Join(testnet.RoundTrip(c, id, 200_000), c.Close()); err != nil {
					return err
				}
			}
			return nil
		})
		go func() {
			for {
				select {
				case <-work.Done():
					return
				case <-time.After(testenv.Scale(50*time.Microsecond, 10*time.Millisecond)):
					signalEveryThread()
				}
			}
		}()
		require.NoError(t, work.Wait(t))
	})
}

// signalEveryThread sends this process's threads the signal that the runtime
// uses for preemption.
func signalEveryThread() {
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if tid, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Tgkill(os.Getpid(), tid, unix.SIGURG)
		}
	}
}

// Splice, sendfile and liveness probes look for these, and would go around the stream.
func TestFastConnectionOffersNoDescriptor(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		a, b := testnet.Pair(t, network)
		for _, c := range []net.Conn{a, b} {
			for _, method := range []string{"SyscallConn", "File", "NetConn"} {
				require.False(t, reflect.ValueOf(c).MethodByName(method).IsValid(), method)
			}
		}
	})
}
