package cm

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

func TestSightingFollowsTheListener(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	socket, err := l.(*net.TCPListener).SyscallConn()
	require.NoError(t, err)
	is := func(want listenerKind) {
		t.Helper()
		for range 2 * quickRun {
			seen, err := findListener(host.NamespaceOf(socket), host.AddrPort(l.Addr()))
			require.NoError(t, err)
			require.Equal(t, want, seen.kind)
		}
	}
	is(plainListener)
	cfg, err := config.Default()
	require.NoError(t, err)
	a, why := Listen(ListenConfig{Settings: cfg, Socket: socket, Addr: l.Addr()})
	require.Nil(t, why)
	is(anchoredListener)
	a.Close()
	is(plainListener)
}
