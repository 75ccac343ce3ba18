//go:build !linux

package cm

import (
	"context"
	"io"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/rdmacm"
	"github.com/sdpnet/sdpnet/internal/setup"
)

// DialRDMA fails: RDMA needs Linux.
func DialRDMA(context.Context, netip.AddrPort, netip.AddrPort, *setup.Config) (Conn, error) {
	return Conn{}, rdmacm.LoadLibraries()
}

// ListenRDMA fails: RDMA needs Linux.
func ListenRDMA(netip.AddrPort, bool, *setup.Config, Queue) (io.Closer, error) {
	return nil, rdmacm.LoadLibraries()
}
