package cm

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/sdp"
)

// Conn is a direct connection and its addresses.
type Conn struct {
	Stream        *sdp.Conn
	Local, Remote netip.AddrPort // zero if it was made through a Unix socket file
	RDMA          bool           // otherwise shared memory
}

// plain returns an address as both ends of a connection spell it.
func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

func plainAddr(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(plain(a.Addr()), a.Port()) }
