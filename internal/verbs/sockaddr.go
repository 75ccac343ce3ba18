//go:build linux && cgo

package verbs

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"syscall"
)

// encodeAddr writes a sockaddr_in or sockaddr_in6 into b, which is zeroed.
func encodeAddr(b []byte, addr netip.AddrPort) {
	binary.BigEndian.PutUint16(b[2:], addr.Port())
	ip := addr.Addr()
	if ip.Is4() {
		binary.NativeEndian.PutUint16(b, syscall.AF_INET)
		copy(b[4:], ip.AsSlice())
		return
	}
	binary.NativeEndian.PutUint16(b, syscall.AF_INET6)
	copy(b[8:], ip.AsSlice())
	if scope, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		binary.NativeEndian.PutUint32(b[24:], uint32(scope))
	}
}

// decodeAddr returns the zero value for any other family.
func decodeAddr(b []byte) netip.AddrPort {
	port := binary.BigEndian.Uint16(b[2:])
	switch binary.NativeEndian.Uint16(b) {
	case syscall.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port)
	case syscall.AF_INET6:
		ip := netip.AddrFrom16([16]byte(b[8:])).Unmap()
		if scope := binary.NativeEndian.Uint32(b[24:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}
