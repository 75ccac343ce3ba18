//go:build linux

package parity

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestDialWriteCloseBeforeAccept(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		sent := make(map[string]testnet.Stream)
		for id, n := range []int{0, 1, 5000, testenv.Scale(1<<20, 32<<10), 0, 70} {
			c := testnet.Dial(t, network, l.Addr().String())
			s := testnet.Stream{ID: uint32(id)}
			require.NoError(t, testnet.Do(t, func() error { return errors.Join(s.Send(c, n, 3000), c.Close()) }))
			sent[c.LocalAddr().String()] = s
		}
		for range len(sent) {
			c := testnet.Accept(t, l)
			require.Contains(t, sent, c.RemoteAddr().String())
			drained(t, c, sent[c.RemoteAddr().String()])
			delete(sent, c.RemoteAddr().String())
		}
	})
}

func TestBurstBeforeAccept(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		var dials []*testnet.Call
		for range testenv.Scale(500, 24) {
			dials = append(dials, testnet.Go(func() error {
				c, err := testnet.DialTo(network, l.Addr().String())
				if err != nil {
					return err
				}
				_, err = io.WriteString(c, c.LocalAddr().String())
				return errors.Join(err, c.Close())
			}))
		}
		for _, dial := range dials {
			require.NoError(t, dial.Wait(t))
		}
		for range dials {
			c := testnet.Accept(t, l)
			expect(t, c, c.RemoteAddr().String())
			require.Equal(t, io.EOF, readError(t, c))
		}
	})
}

func TestServerSpeaksFirst(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				_, _ = io.WriteString(c, "220 ready")
				c.Close()
			}
		}()
		for range testenv.Scale(300, 10) {
			c := testnet.Dial(t, network, l.Addr().String())
			expect(t, c, "220 ready")
			require.Equal(t, io.EOF, readError(t, c))
			c.Close()
		}
	})
}

func TestResetBeforeAcceptIsNoErrorOfAccept(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		require.NoError(t, abort(testnet.Dial(t, network, l.Addr().String())))
		good := testnet.Dial(t, network, l.Addr().String())
		for range 2 {
			if c := testnet.Accept(t, l); c.RemoteAddr().String() == good.LocalAddr().String() {
				works(t, good, c)
			} else {
				require.ErrorIs(t, readError(t, c), syscall.ECONNRESET)
			}
		}
	})
}

func TestClosingListenerResetsOnlyTheUnaccepted(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
		quiet, talker := testnet.Dial(t, network, l.Addr().String()), testnet.Dial(t, network, l.Addr().String())
		write(t, talker, "anyone?")
		read := goRead(quiet).Blocked(t)
		require.NoError(t, testnet.Do(t, l.Close))
		require.ErrorIs(t, read.Wait(t), syscall.ECONNRESET)
		require.ErrorIs(t, readError(t, talker), syscall.ECONNRESET)
		works(t, a, b)
	})
}

// A dial that races with the listener's Close fails, is reset or is served.
// It is never left hanging.
func TestDialRacesListenerClose(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for range testenv.Scale(40, 4) {
			l := listenOn(t, network, testnet.OwnPort(t, network))
			go testnet.ServeEcho(l)
			var dialers []*testnet.Call
			for id := range 3 {
				dialers = append(dialers, testnet.Go(func() error {
					for {
						c, err := testnet.DialTo(network, l.Addr().String())
						if err == nil {
							err = testnet.RoundTrip(c, uint32(id), 10)
							c.Close()
						}
						if err != nil {
							return err
						}
					}
				}))
			}
			time.Sleep(rand.N(testenv.Scale(2*time.Millisecond, 300*time.Millisecond)))
			require.NoError(t, testnet.Do(t, l.Close))
			for _, d := range dialers {
				err := d.Wait(t)
				require.True(t, gone(err) || errors.Is(err, syscall.ECONNREFUSED), "%v", err)
			}
		}
	})
}

// Clients wait for a server to start by dialing again while they are refused.
func TestDialRacesListen(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for range testenv.Scale(80, 4) {
			l := listenOn(t, network, testnet.OwnPort(t, network))
			address := l.Addr().String()
			require.NoError(t, l.Close())
			dialer := testnet.Go(func() error {
				for {
					c, err := testnet.DialTo(network, address)
					if err == nil {
						return c.Close()
					}
					if !errors.Is(err, syscall.ECONNREFUSED) {
						return err
					}
				}
			})
			time.Sleep(rand.N(testenv.Scale(time.Millisecond, 100*time.Millisecond)))
			l = listenOn(t, network, address)
			require.NoError(t, dialer.Wait(t))
			require.NoError(t, l.Close())
		}
	})
}

// Dials are cancelled at every stage. Accept reports none of that, and no
// connection that it returns is left open with nobody at the other end.
func TestCancelledDialsLeaveNoOrphan(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		ended := make(chan *testnet.Call, 1000)
		acceptor := testnet.Go(func() error {
			defer close(ended)
			for {
				c, err := l.Accept()
				if err != nil {
					return err
				}
				ended <- testnet.Go(func() error { testnet.Echo(c); return nil })
			}
		})
		start := time.Now()
		testnet.Dial(t, network, l.Addr().String()).Close()
		span := time.Since(start)
		for range testenv.Scale(300, 20) {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(rand.N(span>>rand.IntN(6)+1), cancel)
			c, err := testnet.DialContext(ctx, network, l.Addr().String())
			if err != nil {
				require.ErrorIs(t, err, context.Canceled)
				continue
			}
			// Once Dial has returned, its context has no hold on the connection.
			cancel()
			require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(c, 1, 10) }))
			c.Close()
		}
		require.NoError(t, l.Close())
		require.ErrorIs(t, acceptor.Wait(t), net.ErrClosed)
		for call := range ended {
			require.NoError(t, call.Wait(t))
		}
	})
}

// Accept deadlines that strike as connections arrive lose none of them.
func TestAcceptorsWithDeadlinesLoseNothing(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := listenOn(t, testnet.Auto, testnet.AnyPort(t, network))
		var acceptors []*testnet.Call
		for range 3 {
			acceptors = append(acceptors, testnet.Go(func() error {
				for {
					_ = l.(interface{ SetDeadline(time.Time) error }).SetDeadline(
						time.Now().Add(rand.N(testenv.Scale(300*time.Microsecond, 30*time.Millisecond))))
					c, err := l.Accept()
					if err == nil {
						go testnet.Echo(c)
					} else if !errors.Is(err, os.ErrDeadlineExceeded) {
						return err
					}
				}
			}))
		}
		for i := range testenv.Scale(300, 16) {
			c := testnet.Dial(t, []string{network, "tcp"}[i%2], l.Addr().String())
			require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(c, 1, 10) }), fmt.Sprint("dial ", i))
			c.Close()
		}
		require.NoError(t, l.Close())
		for _, a := range acceptors {
			require.ErrorIs(t, a.Wait(t), net.ErrClosed)
		}
	})
}

func TestListenerFileIsTheTCPSocket(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		testnet.PairOn(t, network, l) // one that has never accepted would leave the fast paths to the heir
		f, err := l.File()
		require.NoError(t, err)
		heir, err := net.FileListener(f)
		require.NoError(t, err)
		defer heir.Close()
		require.NoError(t, f.Close())
		require.Equal(t, l.Addr(), heir.Addr())

		// The heir is a plain listener, so dialers must now come by TCP.
		works(t, testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l))
		require.NoError(t, testnet.Do(t, l.Close))
		works(t, testnet.Dial(t, testnet.Auto, heir.Addr().String()), testnet.Accept(t, heir))
	})
}
