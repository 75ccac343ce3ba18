package sdpnet_test

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestMain(m *testing.M) { testenv.Main(m, nil) }

// connect returns both ends of a connection on the given transport. For "tcp"
// that is the fallback: our Dial to a plain listener.
func connect(transport, host string) (client, server net.Conn, err error) {
	listen := sdpnet.Listen
	if transport == "tcp" {
		listen = net.Listen
	}
	l, err := listen(transport, net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	if client, err = sdpnet.Dial(transport, l.Addr().String()); err != nil {
		return nil, nil, err
	}
	if server, err = l.Accept(); err != nil {
		client.Close()
	}
	return client, server, err
}

func pair(t *testing.T, transport string) (client, server sdpnet.Conn) {
	t.Helper()
	c, s, err := connect(transport, testenv.Host(t, transport))
	require.NoError(t, err)
	t.Cleanup(func() {
		c.Close()
		s.Close()
	})
	require.Equal(t, transport, sdpnet.TransportOf(c).String())
	require.Equal(t, transport, sdpnet.TransportOf(s).String())
	return c.(sdpnet.Conn), s.(sdpnet.Conn)
}

func TestConn(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		host := testenv.Host(t, transport)
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
			c, s, err := connect(transport, host)
			return c, s, func() {
				c.Close()
				s.Close()
			}, err
		})
	})
}

func TestHalfClose(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		c, s := pair(t, transport)
		_, err := io.WriteString(c, "question")
		require.NoError(t, err)
		require.NoError(t, c.CloseWrite())
		got, err := io.ReadAll(s)
		require.NoError(t, err)
		require.Equal(t, "question", string(got))

		// The other direction outlives its initial credit.
		answer := make([]byte, 1<<20)
		go func() {
			for p := answer; len(p) > 0; p = p[1024:] {
				if _, err := s.Write(p[:1024]); err != nil {
					break
				}
			}
			s.Close()
		}()
		got, err = io.ReadAll(c)
		require.NoError(t, err)
		require.Len(t, got, len(answer))
	})
}

func TestSteadyReadAndWriteDoNotAllocate(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		requireNoAllocation(t, func() (net.Conn, net.Conn) { return pair(t, transport) })
	})
}

func TestStreamThatHasMovedDoesNotAllocate(t *testing.T) {
	requireNoAllocation(t, func() (net.Conn, net.Conn) {
		c, s := testnet.Pair(t, testenv.AnchoredSHM)
		testnet.MoveUp(t, c, s)
		return c, s
	})
}

func requireNoAllocation(t *testing.T, connect func() (client, server net.Conn)) {
	for _, size := range []int{64, 8 << 10} {
		c, s := connect()
		go func() {
			buf := make([]byte, size)
			for {
				if _, err := io.ReadFull(s, buf); err != nil {
					return
				}
				if _, err := s.Write(buf); err != nil {
					return
				}
			}
		}()
		buf := make([]byte, size)
		var failed error
		roundTrip := func() {
			if _, err := c.Write(buf); err != nil {
				failed = err
			} else if _, err := io.ReadFull(c, buf); err != nil {
				failed = err
			}
		}
		for range 100 {
			roundTrip()
		}
		require.Zero(t, testing.AllocsPerRun(500, roundTrip), "%d bytes", size)
		require.NoError(t, failed)
	}
}
