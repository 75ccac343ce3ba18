//go:build !linux

package cm

import (
	"context"
	"io"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// DialRDMA fails: RDMA needs Linux.
func DialRDMA(context.Context, netip.AddrPort, netip.AddrPort, *config.Config) (Conn, error) {
	return Conn{}, rdmacm.LoadLibraries()
}

// ListenRDMA fails: RDMA needs Linux.
func ListenRDMA(netip.AddrPort, bool, *config.Config, Queue) (io.Closer, error) {
	return nil, rdmacm.LoadLibraries()
}
