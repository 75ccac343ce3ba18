package cm

import (
	"context"
	"net"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// Nobody may get around the firewall to a listener that serves TCP. So for each
// direct connection, a dialer of another user first visits: it connects by TCP,
// and names that connection's port in its Hello. Accept never returns a visit.

// visit connects to remote by TCP.
func visit(ctx context.Context, source netip.Addr, remote netip.AddrPort) (net.Conn, error) {
	d := net.Dialer{
		LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0)),
		KeepAlive: -1,
		Control:   func(_, _ string, socket syscall.RawConn) error { return host.MarkVisit(socket, remote.Addr()) },
	}
	d.SetMultipathTCP(false)
	c, err := d.DialContext(ctx, "tcp", remote.String())
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // the dial's own
		return nil, &config.Unavailable{Cause: "the listener is another user's, and TCP does not reach it", Err: op.Err}
	}
	return c, err
}

// hasVisited reports whether user holds a visit from that address which has
// reached local, and not some other server.
func hasVisited(user uint32, from, local netip.AddrPort) bool {
	visitor, err := host.Here.FindConnected(from, local)
	if err != nil || visitor.Inode == 0 || visitor.UID != user || !visitor.MayBeVisit {
		return false
	}
	_, err = host.Here.FindConnected(local, from)
	return err == nil
}
