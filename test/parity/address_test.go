//go:build linux

package parity

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestAddresses(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		a, b := testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
		check := func() {
			for _, addr := range []net.Addr{l.Addr(), a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr()} {
				require.IsType(t, &net.TCPAddr{}, addr)
				require.Equal(t, "tcp", addr.Network())
				require.Equal(t, testenv.Host(t, network), addr.(*net.TCPAddr).IP.String())
				require.NotZero(t, addr.(*net.TCPAddr).Port)
			}
			require.Equal(t, a.LocalAddr(), b.RemoteAddr())
			require.Equal(t, a.RemoteAddr(), b.LocalAddr())
			require.Equal(t, l.Addr(), b.LocalAddr())
			require.NotEqual(t, a.LocalAddr(), a.RemoteAddr())
		}
		check()
		a.Close()
		b.Close()
		l.Close()
		check()
	})
}

// Servers key their tables on the remote address, whatever the transport, and
// for as long as their own end is open.
func TestRemoteAddressesAreUnique(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l, err := sdpnet.Listen("tcp", testnet.AnyPort(t, network))
		require.NoError(t, err)
		defer l.Close()
		seen := make(map[string]bool)
		for i := range testenv.Scale(600, 30) {
			a := testnet.Dial(t, []string{network, network, "tcp"}[i%3], l.Addr().String())
			remote := testnet.Accept(t, l).RemoteAddr().String()
			require.Equal(t, a.LocalAddr().String(), remote)
			require.False(t, seen[remote], "%s is in use twice", remote)
			seen[remote] = true
			if i%3 == 0 {
				a.Close()
			}
		}
	})
}

func TestNobodyListens(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := listenOn(t, network, testnet.OwnPort(t, network))
		address := l.Addr().String()
		for range 5 {
			a, b := testnet.Dial(t, network, address), testnet.Accept(t, l)
			require.NoError(t, l.Close())

			_, err := testnet.DialTo(network, address)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			require.IsType(t, &net.OpError{}, err)
			name, _ := testnet.Ours(network)
			require.Regexp(t, "^dial "+name+" "+address+": .*connection refused", err.Error())

			// The port is free at once, though a connection of the old listener lives.
			l = listenOn(t, network, address)
			works(t, a, b)
		}
	})
}

func TestPortInUse(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, pair := range [][2]string{{network, network}, {network, "tcp"}, {"tcp", network}} {
			_, err := testnet.ListenAt(pair[1], listenOn(t, pair[0], testnet.AnyPort(t, network)).Addr().String())
			require.ErrorIs(t, err, syscall.EADDRINUSE, "%s after %s", pair[1], pair[0])
			require.ErrorContains(t, err, "bind: address already in use")
		}
	})
}

func listenOn(t *testing.T, network, address string) net.Listener {
	t.Helper()
	l, err := testnet.ListenAt(network, address)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}
