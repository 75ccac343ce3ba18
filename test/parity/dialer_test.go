//go:build linux

package parity

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

type control = func(network, address string, c syscall.RawConn) error

// noDNS reads the hosts file, and sends no query anywhere.
var noDNS = &net.Resolver{
	PreferGo: true,
	Dial:     func(context.Context, string, string) (net.Conn, error) { return nil, errOther },
}

// ours returns the Dialer with the same fields as d.
func ours(d net.Dialer) *sdpnet.Dialer {
	return &sdpnet.Dialer{
		Timeout: d.Timeout, Deadline: d.Deadline, LocalAddr: d.LocalAddr, FallbackDelay: d.FallbackDelay,
		Resolver: d.Resolver, Control: d.Control, ControlContext: d.ControlContext,
	}
}

func portOf(l net.Listener) string { return fmt.Sprint(l.Addr().(*net.TCPAddr).Port) }

// unservedAddress returns a loopback address that refuses connections, and
// keeps other programs from listening there.
func unservedAddress(t *testing.T) string {
	t.Helper()
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	require.NoError(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(fd)
	require.NoError(t, err)
	return fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port)
}

func needIPv6(t *testing.T) {
	t.Helper()
	l, err := net.Listen("tcp6", "[::1]:0")
	if err != nil {
		t.Skipf("needs IPv6 on loopback: %v", err)
	}
	l.Close()
}

func TestDialErrorsAreThoseOfNet(t *testing.T) {
	l := listenOn(t, testnet.Auto, "127.0.0.1:0")
	served, unserved := l.Addr().String(), unservedAddress(t)
	testnet.Dial(t, testnet.Auto, served) // so that a fast path stands ready
	testnet.Accept(t, l)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	expired, cancel := context.WithDeadline(t.Context(), longAgo)
	defer cancel()
	for _, c := range []struct {
		name             string
		dialer           net.Dialer
		ctx              context.Context
		network, address string
	}{
		{name: "refused", address: unserved},
		{name: "refused on tcp4", network: "tcp4", address: unserved},
		{name: "refused from an address", address: unserved, dialer: net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}},
		{name: "refused by name", network: "tcp4", address: "localhost" + unserved[len("127.0.0.1"):]},
		{name: "port 0", address: "127.0.0.1:0"},
		{name: "no address"},
		{name: "no port", address: "127.0.0.1"},
		{name: "bad port", address: "127.0.0.1:70000"},
		{name: "unknown service", address: "127.0.0.1:no-such-service"},
		{name: "too many colons", address: "::1:80"},
		{name: "unknown host", address: "no-such-host.invalid.:80"},
		{name: "unknown network", network: "tcp5", address: served},
		{name: "wrong family", network: "tcp6", address: served},
		{name: "missing Unix socket", network: "unix", address: t.TempDir() + "/missing"},
		{name: "cancelled", ctx: cancelled, address: served},
		{name: "context expired", ctx: expired, address: served},
		{name: "Deadline passed", dialer: net.Dialer{Deadline: longAgo}, address: served},
		{name: "negative Timeout", dialer: net.Dialer{Timeout: -time.Second}, address: served},
		{name: "LocalAddr of UDP", dialer: net.Dialer{LocalAddr: &net.UDPAddr{}}, address: served},
		{name: "LocalAddr of IPv6", dialer: net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv6loopback}}, address: served},
		{name: "LocalAddr of another host", dialer: net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(203, 0, 113, 9)}}, address: served},
		{name: "LocalAddr in use", dialer: net.Dialer{LocalAddr: l.Addr()}, address: served},
		{name: "Control fails", address: served, dialer: net.Dialer{
			Control: func(string, string, syscall.RawConn) error { return errOther },
		}},
		{name: "ControlContext fails", address: served, dialer: net.Dialer{
			Control:        func(string, string, syscall.RawConn) error { return nil },
			ControlContext: func(context.Context, string, string, syscall.RawConn) error { return errOther },
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.ctx == nil {
				c.ctx = t.Context()
			}
			if c.network == "" {
				c.network = "tcp"
			}
			c.dialer.Resolver = noDNS
			_, want := c.dialer.DialContext(c.ctx, c.network, c.address)
			require.Error(t, want)
			conn, got := ours(c.dialer).DialContext(c.ctx, c.network, c.address)
			require.True(t, conn == nil, "Dial returned a connection")
			require.Equal(t, describe(want, nil), describe(got, nil))
		})
	}
	nothingWaits(t, l)
}

// nothingWaits checks that l has no connection to accept.
func nothingWaits(t *testing.T, l net.Listener) {
	t.Helper()
	marker := testnet.Dial(t, "tcp", l.Addr().String())
	require.Equal(t, marker.LocalAddr().String(), testnet.Accept(t, l).RemoteAddr().String())
}

// Programs guard against forged requests to inner addresses in Control. It
// must see what package net shows it, before anything reaches the listener.
func TestControlGuardsEveryPath(t *testing.T) {
	type key struct{}
	testenv.Transports(t, func(t *testing.T, network string) {
		l := listenOn(t, testnet.Auto, testnet.AnyPort(t, network))
		var seen []string
		verdict := errOther
		guard := func(network, address string, c syscall.RawConn) error {
			return errors.Join(verdict, c.Control(func(fd uintptr) {
				protocol, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PROTOCOL)
				seen = append(seen, fmt.Sprint(network, " ", address, " ", protocol == unix.IPPROTO_TCP, " ", err))
			}))
		}
		for _, d := range []sdpnet.Dialer{
			{Control: guard},
			{ControlContext: func(ctx context.Context, network, address string, c syscall.RawConn) error {
				assert.Equal(t, "value", ctx.Value(key{}))
				return guard(network, address, c)
			}},
		} {
			ctx := context.WithValue(t.Context(), key{}, "value")
			want := []string{"tcp4 " + l.Addr().String() + " true <nil>"}
			seen, verdict = nil, errOther
			_, err := d.DialContext(ctx, network, l.Addr().String())
			require.ErrorIs(t, err, errOther)
			require.Equal(t, want, seen)
			nothingWaits(t, l)

			seen, verdict = nil, nil
			c, err := d.DialContext(ctx, network, l.Addr().String())
			require.NoError(t, err)
			defer c.Close()
			require.Equal(t, want, seen)
			require.NotEqual(t, sdpnet.TCP, sdpnet.TransportOf(c), "a guard alone is no reason for TCP")
			works(t, c, testnet.Accept(t, l))
		}
	})
}

func socketOption(set func(fd int) error) control {
	return func(_, _ string, c syscall.RawConn) error {
		var err error
		return errors.Join(c.Control(func(fd uintptr) { err = set(int(fd)) }), err)
	}
}

// Routing policy acts on a device or a mark, and a fast path would escape it.
func TestSocketWithPolicyUsesTCP(t *testing.T) {
	testenv.NeedRoot(t, "mark a socket")
	for name, policy := range map[string]control{
		"device": socketOption(func(fd int) error { return unix.BindToDevice(fd, "lo") }),
		"mark":   socketOption(func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, 0x5d) }),
	} {
		t.Run(name+" of the dialer", func(t *testing.T) {
			l := listenOn(t, testnet.Auto, "127.0.0.1:0")
			d := sdpnet.Dialer{Control: policy}
			c, err := d.Dial("tcp", l.Addr().String())
			require.NoError(t, err)
			defer c.Close()
			require.IsType(t, &net.TCPConn{}, c)
			require.NotEmpty(t, sdpnet.InfoOf(c).PassedOver)
			works(t, c, testnet.Accept(t, l))

			_, err = d.Dial("shm", l.Addr().String())
			require.ErrorAs(t, err, new(*sdpnet.PathError))
		})
		t.Run(name+" of the listener", func(t *testing.T) {
			config := sdpnet.ListenConfig{Control: policy}
			l, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
			require.NoError(t, err)
			defer l.Close()
			require.IsType(t, &net.TCPConn{}, testnet.Dial(t, testnet.Auto, l.Addr().String()))
			require.IsType(t, &net.TCPConn{}, testnet.Accept(t, l))

			_, err = config.Listen(t.Context(), "shm", "127.0.0.1:0")
			require.ErrorAs(t, err, new(*sdpnet.PathError))
		})
	}
}

func TestLocalAddr(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		l := listenOn(t, testnet.Auto, testnet.AnyPort(t, network))
		source := net.ParseIP("127.0.0.9")
		if network == "rdma" {
			source = l.Addr().(*net.TCPAddr).IP
		}
		for range 3 {
			c, err := (&sdpnet.Dialer{LocalAddr: &net.TCPAddr{IP: source}}).Dial(network, l.Addr().String())
			require.NoError(t, err)
			defer c.Close()
			require.Equal(t, source.String(), c.LocalAddr().(*net.TCPAddr).IP.String())
			require.Equal(t, c.LocalAddr().String(), testnet.Accept(t, l).RemoteAddr().String())
		}
	})
}

func TestLocalAddrWithPort(t *testing.T) {
	l := listenOn(t, testnet.Auto, "127.0.0.1:0")
	// No other socket has this IP address, so the port is free there.
	source := net.TCPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.77:" + portOf(l)))
	d := sdpnet.Dialer{LocalAddr: source}
	c, err := d.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, source.String(), c.LocalAddr().String())
	require.Equal(t, source.String(), testnet.Accept(t, l).RemoteAddr().String())
	_, err = d.Dial("tcp", l.Addr().String())
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}

// Each way to name this host reaches the listeners that it reaches on TCP, with
// the same addresses, and over shared memory.
func TestAddressFamiliesAndNames(t *testing.T) {
	needIPv6(t)
	addresses := func(listen func(string, string) (net.Listener, error), dial func(string, string) (net.Conn, error),
		listenAt, dialTo [2]string, want sdpnet.Transport,
	) string {
		l, err := listen(listenAt[0], net.JoinHostPort(listenAt[1], "0"))
		require.NoError(t, err)
		defer l.Close()
		a, err := dial(dialTo[0], net.JoinHostPort(dialTo[1], portOf(l)))
		if err != nil {
			return portless(describe(err, nil))
		}
		defer a.Close()
		b := testnet.Accept(t, l)
		defer b.Close()
		assert.Equal(t, want, sdpnet.TransportOf(a), "%v to %v: %v", dialTo, listenAt, sdpnet.InfoOf(a).PassedOver)
		var text string
		for _, addr := range []net.Addr{l.Addr(), a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr()} {
			// AddrPort shows whether an IPv4 address is held in 4 bytes or 16.
			text += fmt.Sprint(addr.(*net.TCPAddr).AddrPort(), " ")
		}
		return portless(text)
	}
	plain := net.Dialer{Resolver: noDNS}
	for _, listenAt := range [][2]string{
		{"tcp", ""}, {"tcp4", ""}, {"tcp6", ""}, {"tcp", "0.0.0.0"}, {"tcp", "::"},
		{"tcp", "127.0.0.1"}, {"tcp", "127.0.0.5"}, {"tcp", "::1"}, {"tcp", "localhost"}, {"tcp", "::ffff:127.0.0.1"},
	} {
		for _, dialTo := range [][2]string{
			{"tcp", "127.0.0.1"}, {"tcp4", "127.0.0.5"}, {"tcp", "::1"}, {"tcp6", "::1"}, {"tcp", "::ffff:127.0.0.1"},
			{"tcp", "localhost"}, {"tcp4", "localhost"}, {"tcp", ""}, {"tcp6", ""}, {"tcp", "0.0.0.0"}, {"tcp", "::"},
		} {
			assert.Equal(t,
				addresses(net.Listen, plain.Dial, listenAt, dialTo, sdpnet.TCP),
				addresses(sdpnet.Listen, ours(plain).Dial, listenAt, dialTo, sdpnet.SHM),
				"%v to %v", dialTo, listenAt)
		}
	}
}

// Listeners on one port but different addresses each get their own dialers.
func TestSamePortOnOtherAddresses(t *testing.T) {
	first := listenOn(t, testnet.Auto, "127.0.0.2:0")
	listeners := []net.Listener{
		first, listenOn(t, testnet.Auto, "127.0.0.3:"+portOf(first)), listenOn(t, "tcp", "127.0.0.4:"+portOf(first)),
	}
	for range 2 {
		for _, l := range listeners {
			works(t, testnet.Dial(t, testnet.Auto, l.Addr().String()), testnet.Accept(t, l))
		}
	}
}

func TestOtherNetworksAreThoseOfNet(t *testing.T) {
	l, err := sdpnet.Listen("unix", t.TempDir()+"/s")
	require.NoError(t, err)
	defer l.Close()
	require.IsType(t, &net.UnixListener{}, l)
	c, err := sdpnet.Dial("unix", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	require.IsType(t, &net.UnixConn{}, c)
	require.Equal(t, sdpnet.Other, sdpnet.TransportOf(c))

	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = server.Close() }()
	u, err := sdpnet.DialTimeout("udp", server.LocalAddr().String(), time.Minute)
	require.NoError(t, err)
	defer u.Close()
	require.IsType(t, &net.UDPConn{}, u)
}
