package cm

import (
	"context"
	"io"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/setup"
)

var errNoRDMA = &setup.Unavailable{Cause: "this build has no RDMA link"}

// DialRDMA connects to remote over RDMA.
func DialRDMA(_ context.Context, _, _ netip.AddrPort, _ *setup.Config) (Conn, error) {
	return Conn{}, errNoRDMA
}

// ListenRDMA serves addr over RDMA.
func ListenRDMA(_ netip.AddrPort, _ bool, _ *setup.Config, _ Queue) (io.Closer, error) {
	return nil, errNoRDMA
}
