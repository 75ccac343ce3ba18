package anchor

import (
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/setup"
)

// A hopMark is a dialer's mark for an acceptor in another network namespace: the hop
// limit of its handshake, which the acceptor's kernel keeps. Hosts start theirs at
// 64, 128 or 255, so no plain client arrives with one of these.
type hopMark int

const (
	markRDMA      hopMark = 159
	markDirectory hopMark = 191

	maxRouters = 15 // on the way, each of which takes one off
)

var errOwnHopLimit = &setup.Unavailable{Cause: "the socket has a hop limit of its own, which would have to change to mark it"}

// set marks a socket that is about to connect to that address.
func (m hopMark) set(socket syscall.RawConn, to netip.Addr) error {
	level, option := unix.IPPROTO_IP, unix.IP_TTL
	if to.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS
	}
	return host.Control(socket, func(fd int) error {
		if hops, err := unix.GetsockoptInt(fd, level, option); err != nil || hops != 64 && hops != 128 {
			return errOwnHopLimit
		}
		return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, int(m)))
	})
}

// isOn reports whether a connection that was accepted from that address bears m.
func (m hopMark) isOn(socket syscall.RawConn, from netip.Addr) bool {
	// On an accepted socket, these hold the hop limit with which the handshake arrived.
	level, option := unix.IPPROTO_IP, unix.IP_MULTICAST_TTL
	if from.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS
	}
	var hops int
	err := host.Control(socket, func(fd int) (err error) {
		hops, err = unix.GetsockoptInt(fd, level, option)
		return err
	})
	return err == nil && hops <= int(m) && hops >= int(m)-maxRouters
}
