//go:build linux

package parity

import (
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestMain(m *testing.M) {
	testenv.MoveEagerly()
	testenv.Main(m, map[string]testenv.Role{
		// Each reports the transport of one connection.
		"dial": func(args []string) error {
			c, err := sdpnet.Dial(args[0], args[1])
			if err == nil {
				testenv.Say(sdpnet.TransportOf(c))
			} else {
				testenv.Say(err)
			}
			return nil
		},
		"listen": func([]string) error {
			l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return err
			}
			testenv.Say(l.Addr())
			c, err := l.Accept()
			if err == nil {
				testenv.Say(sdpnet.TransportOf(c))
				testenv.Hear()
			}
			return err
		},
	})
}

func TestListenErrorsAreThoseOfNet(t *testing.T) {
	refuse := func(network, address string, _ syscall.RawConn) error {
		return fmt.Errorf("refused %s %s", network, address)
	}
	for _, c := range []struct {
		network, address string
		control          control
	}{
		{"tcp", listenOn(t, testnet.Auto, "127.0.0.1:0").Addr().String(), nil},
		{"tcp", "127.0.0.1", nil},
		{"tcp", "127.0.0.1:70000", nil},
		{"tcp", "203.0.113.9:0", nil},
		{"tcp6", "127.0.0.1:0", nil},
		{"tcp5", "127.0.0.1:0", nil},
		{"udp", "127.0.0.1:0", nil},
		{"unix", t.TempDir() + "/missing/s", nil},
		{"tcp", "127.0.0.1:0", refuse},
	} {
		_, want := (&net.ListenConfig{Control: c.control}).Listen(t.Context(), c.network, c.address)
		require.Error(t, want)
		l, got := (&sdpnet.ListenConfig{Control: c.control}).Listen(t.Context(), c.network, c.address)
		require.True(t, l == nil, "Listen returned a listener")
		require.Equal(t, describe(want, nil), describe(got, nil))
	}
}

// A plain server gets one connection for each dial, with the program's bytes alone.
func TestPlainServerSeesNothingOfOurs(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := listenOn(t, "tcp", testnet.AnyPort(t, network))
		if network != "tcp" && !testenv.Anchored(network) {
			_, err := testnet.DialTo(network, l.Addr().String())
			require.ErrorAs(t, err, new(*sdpnet.PathError))
		}
		for range 3 {
			a, b := testnet.Dial(t, testnet.Auto, l.Addr().String()), testnet.Accept(t, l)
			require.IsType(t, &net.TCPConn{}, a)
			require.Equal(t, a.LocalAddr(), b.RemoteAddr())
			works(t, b, a)
			require.NoError(t, a.Close())
			require.Equal(t, io.EOF, readError(t, b))
		}
		nothingWaits(t, l)
	})
}

// A plain client is accepted though it says nothing, and hears the program alone.
func TestPlainClientSeesNothingOfOurs(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := listenOn(t, testnet.Auto, testnet.AnyPort(t, network))
		works(t, testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l))
		a, b := testnet.Dial(t, "tcp", l.Addr().String()), testnet.Accept(t, l)
		require.IsType(t, &net.TCPConn{}, b)
		works(t, b, a)
		require.NoError(t, b.Close())
		require.Equal(t, io.EOF, readError(t, a))
	})
}

func TestFastOnlyListenerResetsPlainClients(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		c, err := testnet.DialTo("tcp", l.Addr().String())
		if err == nil {
			defer c.Close()
			err = readError(t, c)
		}
		require.ErrorIs(t, err, syscall.ECONNRESET)
		works(t, testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l))
	})
}

// An accepted TCP connection has the options that package net would give it.
func TestKeepAliveOfPlainConnections(t *testing.T) {
	settings := func(c net.Conn) (s []int) {
		raw, err := c.(*net.TCPConn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, raw.Control(func(fd uintptr) {
			for _, o := range [][2]int{
				{unix.SOL_SOCKET, unix.SO_KEEPALIVE}, {unix.SOL_TCP, unix.TCP_KEEPIDLE}, {unix.SOL_TCP, unix.TCP_KEEPINTVL},
				{unix.SOL_TCP, unix.TCP_KEEPCNT}, {unix.SOL_TCP, unix.TCP_NODELAY},
			} {
				v, err := unix.GetsockoptInt(int(fd), o[0], o[1])
				require.NoError(t, err)
				s = append(s, v)
			}
		}))
		return s
	}
	for _, config := range []net.ListenConfig{
		{}, {KeepAlive: -1}, {KeepAlive: 7e9}, {KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 3e9, Count: 2}},
	} {
		theirs, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer theirs.Close()
		l, err := (&sdpnet.ListenConfig{KeepAlive: config.KeepAlive, KeepAliveConfig: config.KeepAliveConfig}).Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()

		dialed, err := (&sdpnet.Dialer{KeepAlive: config.KeepAlive, KeepAliveConfig: config.KeepAliveConfig}).Dial("tcp", theirs.Addr().String())
		require.NoError(t, err)
		defer dialed.Close()
		want := settings(testnet.Accept(t, theirs))
		testnet.Dial(t, "tcp", l.Addr().String())
		require.Equal(t, want, settings(testnet.Accept(t, l)))
		require.Equal(t, want, settings(dialed))
	}
}

func TestUpgrade(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		plain := listenOn(t, "tcp", testnet.OwnPort(t, network)).(*net.TCPListener)
		address := plain.Addr().String()
		early := testnet.Dial(t, testnet.Auto, address)

		l, err := sdpnet.Upgrade(plain)
		require.NoError(t, err)
		require.Equal(t, plain.Addr(), l.Addr())
		works(t, early, testnet.Accept(t, l))
		works(t, testnet.Dial(t, network, address), testnet.Accept(t, l))

		require.NoError(t, l.Close())
		_, err = testnet.DialTo(network, address)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		_, err = sdpnet.Upgrade(plain)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

var reusePort = socketOption(func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })

func TestReusePortSpreadsConnections(t *testing.T) {
	for name, upgraded := range map[string][]bool{"all ours": {true, true, true}, "one plain": {true, false, true}} {
		t.Run(name, func(t *testing.T) {
			address := "127.0.0.1:0"
			var group []net.Listener
			for i, upgrade := range upgraded {
				l, err := (&net.ListenConfig{Control: reusePort}).Listen(t.Context(), "tcp", address)
				require.NoError(t, err)
				if upgrade {
					l, err = sdpnet.Upgrade(l.(*net.TCPListener))
					require.NoError(t, err)
				}
				defer l.Close()
				address, group = l.Addr().String(), append(group, l)
				go func() {
					for c, err := l.Accept(); err == nil; c, err = l.Accept() {
						fmt.Fprint(c, i, " ", sdpnet.TransportOf(c))
						c.Close()
					}
				}()
			}
			answers := func() map[string]int {
				count := make(map[string]int)
				for range 150 {
					c := testnet.Dial(t, testnet.Auto, address)
					answer, err := io.ReadAll(c)
					require.NoError(t, err)
					count[string(answer)]++
					c.Close()
				}
				return count
			}
			count := answers()
			for i, upgrade := range upgraded {
				require.Contains(t, count, fmt.Sprint(i, " ", map[bool]string{true: "shm", false: "tcp"}[upgrade]))
			}
			require.NoError(t, group[0].Close())
			require.NotContains(t, answers(), "0 shm")
		})
	}
}

func TestEnvironmentNarrowsTransports(t *testing.T) {
	l := listenOn(t, testnet.Auto, "127.0.0.1:0")
	for value, want := range map[string]string{"": "shm", "tcp": "tcp", "rdma,tcp": "tcp", "tcp,shm": "shm"} {
		env := []string{"SDPNET_TRANSPORTS=" + value}
		dialer := testenv.Spec{Role: "dial", Args: []string{"tcp", l.Addr().String()}, Env: env}.Start(t)
		require.Equal(t, want, dialer.Line(), "dialer with %q", value)

		listener := testenv.Spec{Role: "listen", Env: env}.Start(t)
		testnet.Dial(t, testnet.Auto, listener.Line())
		require.Equal(t, want, listener.Line(), "listener with %q", value)

		require.NoError(t, dialer.Wait())
		require.NoError(t, listener.Wait())
		require.Empty(t, dialer.Stderr()+listener.Stderr(), "the library prints nothing")
	}
	refused := testenv.Spec{Role: "dial", Args: []string{"shm", l.Addr().String()}, Env: []string{"SDPNET_TRANSPORTS=tcp"}}.Start(t)
	require.Contains(t, refused.Line(), "SDPNET_TRANSPORTS")
}

func TestOptionsNarrowTransports(t *testing.T) {
	l := listenOn(t, testnet.Auto, "127.0.0.1:0")
	c, err := (&sdpnet.Dialer{Options: sdpnet.Options{Transports: []sdpnet.Transport{sdpnet.TCP}}}).Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	require.IsType(t, &net.TCPConn{}, c)
	works(t, c, testnet.Accept(t, l))
}
