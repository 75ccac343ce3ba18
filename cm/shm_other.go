//go:build !linux

package cm

import (
	"context"
	"io"
	"net"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
)

var errNoSHM = &config.Unavailable{Cause: "shared memory needs Linux", Remedy: `use the "tcp" network`}

// DialSHM connects to the listener of remote, which must be on this host.
func DialSHM(context.Context, netip.AddrPort, netip.AddrPort, *config.Config) (Conn, error) {
	return Conn{}, errNoSHM
}

// ListenSHM serves the port of a listening TCP socket over shared memory.
func ListenSHM(syscall.RawConn, *config.Config, Queue) (io.Closer, error) { return nil, errNoSHM }

// DialUnix connects to a Unix socket file, over shared memory if it can.
func DialUnix(context.Context, *net.Dialer, string, *config.Config) (Conn, *net.UnixConn, error) {
	return Conn{}, nil, errNoSHM
}

// ListenUnix listens on a socket file in a way that DialUnix recognises.
func ListenUnix(context.Context, *net.ListenConfig, string, *config.Config, Queue) (*UnixListener, error) {
	return nil, errNoSHM
}

// UnixListener is a Unix listener that serves shared memory too.
type UnixListener struct{ *net.UnixListener }

// Claim reports whether c, just accepted, asks for shared memory.
func (*UnixListener) Claim(*net.UnixConn) bool { return false }
