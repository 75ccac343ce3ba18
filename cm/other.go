//go:build !linux

package cm

import (
	"context"
	"net"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// Off Linux there is no fast path. The *_linux.go files document these names.

var errNotLinux = &config.Unavailable{Cause: "the fast paths need Linux", Remedy: `use the "tcp" network`}

type (
	Plan         struct{}
	Listener     struct{ ListenConfig }
	UnixListener struct{ *net.UnixListener }
)

func Prepare(context.Context, syscall.RawConn, bool, netip.AddrPort, *config.Config) *Plan {
	return new(Plan)
}

func (*Plan) Dialed(stream.Anchor) (*stream.Stream, config.Misses) {
	return nil, config.Missed(errNotLinux)
}
func (*Plan) OnlyDirect(context.Context, stream.Anchor) bool { return false }
func (*Plan) Failed()                                        {}

func Listen(ListenConfig) (*Listener, *config.Misses) { return nil, new(config.Missed(errNotLinux)) }

func (*Listener) Accepted(stream.Anchor) (*stream.Stream, *config.Misses) { return nil, nil }
func (*Listener) Serving() (config.TransportSet, *config.Misses)          { return 0, nil }
func (*Listener) Accepting()                                              {}
func (*Listener) Share()                                                  {}
func (*Listener) Close()                                                  {}

func DialSHM(context.Context, netip.AddrPort, netip.AddrPort, *config.Config) (Conn, error) {
	return Conn{}, errNotLinux
}

func DialRDMA(context.Context, netip.AddrPort, netip.AddrPort, *config.Config) (Conn, error) {
	return Conn{}, errNotLinux
}

func DialUnix(context.Context, *net.Dialer, string, *config.Config) (Conn, *net.UnixConn, error) {
	return Conn{}, nil, errNotLinux
}

func ListenUnix(context.Context, *net.ListenConfig, string, *config.Config, *Queue) (*UnixListener, error) {
	return nil, errNotLinux
}
