//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

var errOther = errors.New("the other party failed")

// choking takes limit bytes, and then fails with err.
type choking struct {
	limit int
	err   error
}

func (w choking) Write(p []byte) (int, error) { return min(len(p), w.limit), w.err }

func counted[N int | int64](n N, err error) (int64, error) { return int64(n), err }

// A probe is one call on a connection.
type probe struct {
	name  string
	needs need
	call  func(c sdpnet.Conn) (int64, error)
}

// A need is what a probe waits for, and so what a state must settle for the
// probe's result to be certain.
type need uint8

const (
	input need = 1 << iota
	inputEnd
	output
	shutdown
)

var probes = []probe{
	{"Read", input, func(c sdpnet.Conn) (int64, error) { return counted(c.Read(make([]byte, 1))) }},
	{"Read nothing", 0, func(c sdpnet.Conn) (int64, error) { return counted(c.Read(nil)) }},
	{"WriteTo", inputEnd, func(c sdpnet.Conn) (int64, error) { return c.WriteTo(io.Discard) }},
	{"WriteTo failing", input, func(c sdpnet.Conn) (int64, error) { return c.WriteTo(choking{1, errOther}) }},
	{"WriteTo short", input, func(c sdpnet.Conn) (int64, error) { return c.WriteTo(choking{}) }},
	{"Write", output, func(c sdpnet.Conn) (int64, error) { return counted(c.Write([]byte("abc"))) }},
	{"Write nothing", output, func(c sdpnet.Conn) (int64, error) { return counted(c.Write(nil)) }},
	{"WriteBuffers", output, func(c sdpnet.Conn) (int64, error) {
		return sdpnet.WriteBuffers(c, &net.Buffers{[]byte("a"), nil, []byte("bc")})
	}},
	{"WriteBuffers nothing", 0, func(c sdpnet.Conn) (int64, error) { return sdpnet.WriteBuffers(c, &net.Buffers{}) }},
	{"ReadFrom", output, func(c sdpnet.Conn) (int64, error) {
		return c.ReadFrom(iotest.DataErrReader(strings.NewReader("abc")))
	}},
	{"ReadFrom nothing", 0, func(c sdpnet.Conn) (int64, error) { return c.ReadFrom(iotest.ErrReader(io.EOF)) }},
	{"ReadFrom failing", 0, func(c sdpnet.Conn) (int64, error) { return c.ReadFrom(iotest.ErrReader(errOther)) }},
	{"Close", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.Close() }},
	{"CloseRead", shutdown, func(c sdpnet.Conn) (int64, error) { return 0, c.CloseRead() }},
	{"CloseWrite", shutdown, func(c sdpnet.Conn) (int64, error) { return 0, c.CloseWrite() }},
	{"SetDeadline", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetDeadline(never) }},
	{"SetReadDeadline", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetReadDeadline(longAgo) }},
	{"SetWriteDeadline", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetWriteDeadline(longAgo) }},
	{"SetNoDelay", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetNoDelay(false) }},
	{"SetKeepAlive", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetKeepAlive(true) }},
	{"SetKeepAlivePeriod", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetKeepAlivePeriod(1) }},
	{"SetKeepAliveConfig", 0, func(c sdpnet.Conn) (int64, error) {
		return 0, c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: -1, Count: 3})
	}},
	{"SetLinger", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetLinger(-1) }},
	{"SetReadBuffer", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetReadBuffer(-1) }},
	{"SetWriteBuffer", 0, func(c sdpnet.Conn) (int64, error) { return 0, c.SetWriteBuffer(0) }},
}

const everything = input | inputEnd | output | shutdown

// states are the conditions that a connection a can be in.
var states = []struct {
	name    string
	settles need
	enter   func(t *testing.T, a, b sdpnet.Conn)
}{
	{"fresh", output | shutdown, func(*testing.T, sdpnet.Conn, sdpnet.Conn) {}},
	{"data waiting", input | output | shutdown, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, b, "hello")
		expect(t, a, "h")
	}},
	{"past deadline", everything, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, b, "hello")
		expect(t, a, "h")
		require.NoError(t, a.SetDeadline(longAgo))
	}},
	{"closed", everything, func(t *testing.T, a, _ sdpnet.Conn) { require.NoError(t, a.Close()) }},
	{"closed past deadline", everything, func(t *testing.T, a, _ sdpnet.Conn) {
		require.NoError(t, a.SetDeadline(longAgo))
		require.NoError(t, a.Close())
	}},
	{"read closed", everything, func(t *testing.T, a, _ sdpnet.Conn) { require.NoError(t, a.CloseRead()) }},
	{"read closed with data waiting", everything, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, b, "hello")
		expect(t, a, "h")
		require.NoError(t, a.CloseRead())
	}},
	{"write closed", output | shutdown, func(t *testing.T, a, _ sdpnet.Conn) { require.NoError(t, a.CloseWrite()) }},
	{"write closed past deadline", everything, func(t *testing.T, a, _ sdpnet.Conn) {
		require.NoError(t, a.CloseWrite())
		require.NoError(t, a.SetDeadline(longAgo))
	}},
	{"peer half-closed after data", everything, func(t *testing.T, _, b sdpnet.Conn) {
		write(t, b, "hello")
		require.NoError(t, b.CloseWrite())
	}},
	{"EOF past deadline", everything, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, b.CloseWrite())
		require.Equal(t, io.EOF, readError(t, a))
		require.NoError(t, a.SetDeadline(longAgo))
	}},
	{"both half-closed", input | inputEnd | output, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, a.CloseWrite())
		require.NoError(t, b.CloseWrite())
		require.Equal(t, io.EOF, readError(t, a))
	}},
	{"peer closed", input | inputEnd, func(t *testing.T, _, b sdpnet.Conn) { require.NoError(t, b.Close()) }},
	{"peer closed and written to", input | inputEnd | output, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, b.Close())
		require.Equal(t, io.EOF, readError(t, a))
		require.True(t, gone(testnet.Do(t, func() error { return writeUntilError(a) })))
	}},
	{"reset", input | inputEnd, func(t *testing.T, _, b sdpnet.Conn) { require.NoError(t, abort(b)) }},
	{"reset after data", input | inputEnd, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, b, "hello")
		expect(t, a, "h")
		require.NoError(t, abort(b))
	}},
	{"reset by unread data", input | inputEnd, func(t *testing.T, a, b sdpnet.Conn) {
		write(t, a, "hello")
		expect(t, b, "h")
		require.NoError(t, b.Close())
	}},
	{"reset and read", output, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, abort(b))
		require.Error(t, readError(t, a))
	}},
	{"reset after EOF", input | inputEnd | output, func(t *testing.T, a, b sdpnet.Conn) {
		require.NoError(t, b.CloseWrite())
		require.Equal(t, io.EOF, readError(t, a))
		require.NoError(t, abort(b))
		require.True(t, gone(testnet.Do(t, func() error { return writeUntilError(a) })))
	}},
}

// Every method, in every state, gives the count and the error that TCP gives.
func TestEveryCallInEveryState(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, state := range states {
			t.Run(state.name, func(t *testing.T) {
				listeners := map[string]net.Listener{"tcp": testnet.Listen(t, "tcp"), network: testnet.Listen(t, network)}
				try := func(network string, p probe) string {
					a, b := testnet.PairOn(t, network, listeners[network])
					defer a.Close()
					defer b.Close()
					state.enter(t, a, b)
					var n int64
					err := testnet.Do(t, func() (err error) { n, err = p.call(a); return err })
					return fmt.Sprint(n, " ", describe(err, a))
				}
				for _, p := range probes {
					if p.needs&^state.settles == 0 {
						assert.Equal(t, try("tcp", p), try(network, p), p.name)
					}
				}
			})
		}
	})
}

// Every way in which a blocked call ends gives the error that TCP gives.
func TestWakingBlockedCalls(t *testing.T) {
	calls := map[string]func(t *testing.T, a sdpnet.Conn) *testnet.Call{
		"Read": func(_ *testing.T, a sdpnet.Conn) *testnet.Call { return goRead(a) },
		"WriteTo": func(_ *testing.T, a sdpnet.Conn) *testnet.Call {
			return testnet.Go(func() error { _, err := a.WriteTo(io.Discard); return err })
		},
		"Write": func(_ *testing.T, a sdpnet.Conn) *testnet.Call {
			return testnet.Go(func() error { _, err := a.Write(zeros); return err })
		},
		"WriteBuffers": func(_ *testing.T, a sdpnet.Conn) *testnet.Call {
			return testnet.Go(func() error { _, err := sdpnet.WriteBuffers(a, &net.Buffers{zeros, zeros}); return err })
		},
		"ReadFrom": func(_ *testing.T, a sdpnet.Conn) *testnet.Call {
			return testnet.Go(func() error { _, err := a.ReadFrom(new(testnet.Stream)); return err })
		},
	}
	reads, writes := []string{"Read", "WriteTo"}, []string{"Write", "WriteBuffers", "ReadFrom"}
	all := append(reads, writes...)
	wakers := []struct {
		name  string
		wakes []string
		wake  func(a, b sdpnet.Conn) error
	}{
		{"Close", all, func(a, _ sdpnet.Conn) error { return a.Close() }},
		{"SetDeadline", all, func(a, _ sdpnet.Conn) error { return a.SetDeadline(longAgo) }},
		{"CloseRead", reads, func(a, _ sdpnet.Conn) error { return a.CloseRead() }},
		{"CloseWrite", writes, func(a, _ sdpnet.Conn) error { return a.CloseWrite() }},
		{"the peer's CloseWrite", reads, func(_, b sdpnet.Conn) error { return b.CloseWrite() }},
		{"the peer's Close", all, func(_, b sdpnet.Conn) error { return b.Close() }},
		{"the peer's reset", all, func(_, b sdpnet.Conn) error { return abort(b) }},
	}
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, waker := range wakers {
			for _, call := range waker.wakes {
				t.Run(call+" by "+waker.name, func(t *testing.T) {
					t.Parallel()
					try := func(network string) string {
						a, b := testnet.Pair(t, network)
						require.NoError(t, b.SetReadBuffer(64<<10))
						blocked := calls[call](t, a).Blocked(t)
						if call != "Read" && call != "WriteTo" {
							// The write has begun, and the rest of this segment is unread.
							require.NoError(t, readError(t, b))
						}
						require.NoError(t, testnet.Do(t, func() error { return waker.wake(a, b) }))
						return describe(blocked.Wait(t), a)
					}
					want, got := try("tcp"), try(network)
					if strings.HasPrefix(waker.name, "the peer") && call != "Read" && call != "WriteTo" {
						// A reset that overtakes a write in the kernel can give either.
						either := strings.NewReplacer("connection reset by peer", "broken pipe", " temporary", "")
						want, got = either.Replace(want), either.Replace(got)
					}
					require.Equal(t, want, got)
				})
			}
		}
	})
}

var zeros = make([]byte, overfull)

func TestListenerErrors(t *testing.T) {
	transcript := func(t *testing.T, network string) []string {
		l := testnet.Listen(t, network)
		var lines []string
		note := func(what string, err error) {
			lines = append(lines, what+": "+strings.ReplaceAll(describe(err, nil), l.Addr().String(), "ADDR"))
		}
		accept := func() error {
			c, err := l.Accept()
			assert.True(t, c == nil, "a connection beside the error %v", err)
			return err
		}
		testnet.Dial(t, network, l.Addr().String())
		note("SetDeadline", l.SetDeadline(longAgo))
		note("Accept past the deadline, with one waiting", testnet.Do(t, accept))
		note("SetDeadline", l.SetDeadline(never))
		testnet.Accept(t, l)

		blocked := testnet.Go(accept).Blocked(t)
		note("SetDeadline", l.SetDeadline(longAgo))
		note("Accept woken by a deadline", blocked.Wait(t))
		note("SetDeadline", l.SetDeadline(never))

		first, second := testnet.Go(accept), testnet.Go(accept).Blocked(t)
		note("Close", l.Close())
		note("Accept woken by Close", first.Wait(t))
		note("Accept woken by Close", second.Wait(t))
		note("Accept", testnet.Do(t, accept))
		note("Close", l.Close())
		note("SetDeadline", l.SetDeadline(never))
		_, err := l.File()
		note("File", err)
		return lines
	}
	testenv.AllTransports(t, func(t *testing.T, network string) {
		require.Equal(t, transcript(t, "tcp"), transcript(t, network))
	})
}

func TestErrorsNameTheNetworkAskedFor(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		var fast sdpnet.Transport
		require.NoError(t, fast.UnmarshalText([]byte(network)))
		options := sdpnet.Options{Transports: []sdpnet.Transport{fast, sdpnet.TCP}}
		for _, asked := range []string{"tcp", "tcp4", "sdp", network} {
			l, err := (&sdpnet.ListenConfig{Options: options}).Listen(t.Context(), asked, testnet.AnyPort(t, network))
			require.NoError(t, err)
			dialed, err := (&sdpnet.Dialer{Options: options}).Dial(asked, l.Addr().String())
			require.NoError(t, err)
			accepted := testnet.Accept(t, l)
			require.Equal(t, fast, sdpnet.TransportOf(dialed))
			require.Equal(t, fast, sdpnet.TransportOf(accepted))
			for _, c := range []net.Conn{dialed, accepted} {
				require.NoError(t, c.Close())
				require.EqualError(t, readError(t, c),
					fmt.Sprintf("read %s %v->%v: use of closed network connection", asked, c.LocalAddr(), c.RemoteAddr()))
			}
			require.NoError(t, l.Close())
		}
	})
}
