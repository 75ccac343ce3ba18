package cm

import (
	"net/netip"
	"strings"
)

// Candidate turns the arguments of a Control function into the address that the
// kernel would connect to.
func Candidate(network, address string) (netip.AddrPort, error) {
	if strings.HasPrefix(address, ":") {
		address = "0.0.0.0" + address
	}
	a, err := netip.ParseAddrPort(address)
	ip := a.Addr().Unmap()
	switch {
	case ip.IsUnspecified() && network == "tcp6":
		ip = netip.IPv6Loopback()
	case ip.IsUnspecified():
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case !ip.IsLinkLocalUnicast():
		ip = ip.WithZone("") // the kernel ignores it
	}
	return netip.AddrPortFrom(ip, a.Port()), err
}
