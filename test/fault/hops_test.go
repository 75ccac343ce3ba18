//go:build linux

package fault

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func withHopLimit(hops int) func(string, string, syscall.RawConn) error {
	return func(_, _ string, socket syscall.RawConn) error {
		return host.Control(socket, func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL, hops) })
	}
}

// The marks for one host are hop limits that a plain client can have too.
func TestPlainClientWithTheHopLimitOfAMark(t *testing.T) {
	l := testnet.Listen(t, testnet.Auto)
	for _, hops := range []int{host.VisitHops, host.VisitHops + 1, host.VisitHops + 2} {
		plain, err := (&net.Dialer{Control: withHopLimit(hops)}).Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		accepted := testnet.Accept(t, l)
		echo := testnet.Go(func() error { return echoZeros(accepted) })
		for range 100 {
			_, err := plain.Write([]byte{0})
			require.NoError(t, err)
			got := []byte{1, 1}
			n, err := plain.Read(got)
			require.NoError(t, err)
			require.Equal(t, []byte{0}, got[:n])
		}
		require.NoError(t, plain.Close())
		requireEnded(t, echo.Wait(t))
	}
}

func TestDialerKeepsAHopLimitOfItsOwn(t *testing.T) {
	l := testnet.Listen(t, testnet.Auto)
	require.Equal(t, sdpnet.SHM, sdpnet.TransportOf(testnet.Dial(t, testnet.Auto, l.Addr().String())))
	c, err := (&sdpnet.Dialer{Control: withHopLimit(255)}).Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	socket, err := c.(*net.TCPConn).SyscallConn()
	require.NoError(t, err)
	hops, err := host.HopLimit(socket, host.AddrPort(l.Addr()).Addr())
	require.NoError(t, err)
	require.Equal(t, 255, hops)
	require.Contains(t, sdpnet.InfoOf(c).PassedOver[0].Cause, "hop limit")
}
