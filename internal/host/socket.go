package host

import (
	"net"
	"net/netip"
)

// Offsets are the kernel's counts of a TCP connection's bytes.
type Offsets struct {
	Open    bool   // we may still write
	Written uint64 // by us; valid while Open
	Ended   bool   // we have shut our direction down

	Arrived   uint64 // from the peer
	Read      uint64 // of those, by us
	PeerEnded bool
}

// Bound is where a TCP socket listens.
type Bound struct {
	Addr   netip.AddrPort // never IPv4-mapped
	V6Only bool
	Inode  uint32
	Shared bool // other sockets may listen on the same port
}

// Serves reports whether the socket would take a connection to local, if that is an
// address of this host.
func (b Bound) Serves(local netip.Addr) bool {
	switch bound := b.Addr.Addr(); {
	case !bound.IsUnspecified():
		return local.WithZone("") == bound.WithZone("")
	case bound.Is4():
		return local.Is4()
	}
	return local.Is6() || !b.V6Only
}

// AddrPort returns a *net.TCPAddr in the form that this package uses.
func AddrPort(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	return Unmapped(tcp.AddrPort())
}

// Unmapped returns a with an IPv4 address in its own form.
func Unmapped(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}
