package anchor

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
			seen, err := sightings.find(host.NamespaceOf(socket), host.AddrPort(l.Addr()))
			require.NoError(t, err)
			require.Equal(t, want, seen.kind)
		}
	}
	is(plainListener)
	cfg, err := config.Default()
	require.NoError(t, err)
	a, err := Announce(socket, cfg, nil)
	require.NoError(t, err)
	is(anchoredListener)
	a.Close()
	is(plainListener)
}
