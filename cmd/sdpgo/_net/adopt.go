// Sdpgo adds this file to the plain copy of package net that the library uses.

package net

import (
	"internal/poll"
	"net/netip"
	_ "unsafe" // for go:linkname
)

// Package os provides this function under the original's name.
//
//go:linkname newUnixFile net.newUnixFile

// Adopt makes a connection of a socket that nothing is using, and returns the
// socket's new place. Until it is copied back, the original must not be used.
func Adopt(socket *poll.FD, family, sotype int, network string, local, remote netip.AddrPort) (*TCPConn, *poll.FD) {
	fd := &netFD{
		pfd: *socket, family: family, sotype: sotype, net: network,
		laddr: TCPAddrFromAddrPort(local), raddr: TCPAddrFromAddrPort(remote),
	}
	return &TCPConn{conn{fd}}, &fd.pfd
}
