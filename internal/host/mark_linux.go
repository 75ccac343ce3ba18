package host

import (
	"cmp"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

// A dialer marks its socket by its hop limit, which the acceptor's kernel keeps. So
// the process that accepts learns of it for one getsockopt, and no byte is sent.

func hopOption(peer netip.Addr, v4, v6 int) (level, option int) {
	if peer.Unmap().Is4() {
		return unix.IPPROTO_IP, v4
	}
	return unix.IPPROTO_IPV6, v6
}

func hopsOf(socket syscall.RawConn, level, option int) (hops int, err error) {
	err = Control(socket, func(fd int) (err error) {
		hops, err = unix.GetsockoptInt(fd, level, option)
		return os.NewSyscallError("getsockopt", err)
	})
	return hops, err
}

// HopLimit returns that of a socket's packets to an address.
func HopLimit(socket syscall.RawConn, to netip.Addr) (int, error) {
	level, option := hopOption(to, unix.IP_TTL, unix.IPV6_UNICAST_HOPS)
	return hopsOf(socket, level, option)
}

// DefaultHopLimit returns that of a new socket, or zero if none can be made.
func DefaultHopLimit(to netip.Addr) int {
	fd, err := Here.Socket(int(family(to.Unmap())), unix.SOCK_STREAM, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	level, option := hopOption(to, unix.IP_TTL, unix.IPV6_UNICAST_HOPS)
	hops, _ := unix.GetsockoptInt(fd, level, option)
	return hops
}

// SetHopLimit sets a socket's. That fails for MPTCP.
func SetHopLimit(socket syscall.RawConn, to netip.Addr, hops int) error {
	level, option := hopOption(to, unix.IP_TTL, unix.IPV6_UNICAST_HOPS)
	return Control(socket, func(fd int) error {
		return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, hops))
	})
}

// ArrivalHops returns the hop limit with which the handshake of an accepted socket
// arrived, or zero if the kernel does not say.
func ArrivalHops(socket syscall.RawConn, from netip.Addr) int {
	level, option := hopOption(from, unix.IP_MULTICAST_TTL, unix.IPV6_MULTICAST_HOPS)
	hops, _ := hopsOf(socket, level, option)
	return hops
}

// VisitHops is the hop limit of a visit: a connection that only shows that the
// firewall lets its dialer through, and is not for Accept.
const VisitHops = 130

// MarkVisit marks a socket as a visit. Since a visit is dropped, it also gets a sign
// that no plain client has by chance: two multicast options, which TCP ignores, are off.
func MarkVisit(socket syscall.RawConn, to netip.Addr) error {
	return cmp.Or(SetHopLimit(socket, to, VisitHops), Control(socket, func(fd int) error {
		return os.NewSyscallError("setsockopt", cmp.Or(
			unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0),
			unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, 0)))
	}))
}

// showsVisit decodes the first byte of struct inet_diag_sockopt, whose fifth and
// seventh bit fields are those two options.
func showsVisit(fields byte) bool {
	both := byte(1<<4 | 1<<6)
	if cpu.IsBigEndian {
		both = 1<<3 | 1<<1
	}
	return fields&both == 0
}
