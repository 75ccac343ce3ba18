package host

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Control calls f with a socket's descriptor, and returns the first error.
func Control(socket syscall.RawConn, f func(fd int) error) (err error) {
	ctlErr := socket.Control(func(fd uintptr) { err = f(int(fd)) })
	return cmp.Or(ctlErr, err)
}

// BoundOf describes a listening socket.
func BoundOf(socket syscall.RawConn) (b Bound, err error) {
	err = Control(socket, func(fd int) error {
		var st unix.Stat_t
		if err := unix.Fstat(fd, &st); err != nil {
			return os.NewSyscallError("fstat", err)
		}
		shared, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT)
		b.Inode, b.Shared = uint32(st.Ino), err != nil || shared != 0
		switch sa, _ := unix.Getsockname(fd); sa := sa.(type) {
		case *unix.SockaddrInet4:
			b.Addr = netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
		case *unix.SockaddrInet6:
			addr := netip.AddrFrom16(sa.Addr).Unmap()
			if sa.ZoneId != 0 {
				addr = addr.WithZone(strconv.Itoa(int(sa.ZoneId)))
			}
			if b.Addr = netip.AddrPortFrom(addr, uint16(sa.Port)); addr == netip.IPv6Unspecified() {
				b.V6Only, err = v6Only(fd, b.Addr.Port())
				return err
			}
		default:
			return os.NewSyscallError("getsockname", unix.EAFNOSUPPORT)
		}
		return nil
	})
	return b, err
}

// v6Only is for a socket that listens on "::". Older kernels do not answer this for
// an MPTCP socket, which Go's listeners are.
func v6Only(fd int, port uint16) (bool, error) {
	if only, err := unix.GetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY); err == nil {
		return only != 0, nil
	}
	// Only a socket that listens on the wildcard receives for the wildcard.
	s, err := namespaceOf(fd).FindListener(netip.IPv6Loopback(), netip.AddrPortFrom(netip.IPv6Unspecified(), port))
	return s.V6Only, os.NewSyscallError("finding IPV6_V6ONLY", err)
}

// Steered reports whether a socket is bound to a device or has a firewall mark. A kernel
// that does not know those options, as gVisor, steers nothing by them.
func Steered(socket syscall.RawConn) (steered bool) {
	_ = socket.Control(func(fd uintptr) {
		device, _ := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		mark, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK)
		steered = device != "" || mark != 0
	})
	return steered
}

// TCPOffsets returns the counts of a connection, which this end dialed or accepted.
func TCPOffsets(socket syscall.RawConn, dialed bool) (at Offsets, err error) {
	err = Control(socket, func(fd int) error {
		// The counts and the lengths of the queues must be of one moment.
		for last := new(unix.TCPInfo); ; {
			unread, err1 := unix.IoctlGetInt(fd, unix.SIOCINQ)
			unacked, err2 := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
			info, err3 := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err := cmp.Or(err1, err2, err3); err != nil {
				return err
			}
			if info.State == last.State && info.Bytes_acked == last.Bytes_acked && info.Bytes_received == last.Bytes_received {
				at = offsetsOf(info, uint64(unread), uint64(unacked), dialed)
				return nil
			}
			last = info
		}
	})
	return at, err
}

func offsetsOf(info *unix.TCPInfo, unread, unacked uint64, dialed bool) Offsets {
	at := Offsets{Written: info.Bytes_acked + unacked, Arrived: info.Bytes_received}
	switch info.State {
	case unix.BPF_TCP_ESTABLISHED:
		at.Open = true
	case unix.BPF_TCP_CLOSE_WAIT:
		at.Open, at.PeerEnded = true, true
	case unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_FIN_WAIT2:
		at.Ended = true
	default:
		at.Ended, at.PeerEnded = true, true
	}
	// The kernel counts our SYN and the peer's FIN as a byte each.
	if dialed && at.Written > 0 {
		at.Written--
	}
	if at.PeerEnded && at.Arrived > unread {
		at.Arrived--
	}
	at.Read = at.Arrived - unread
	return at
}

// DialedSince returns about the earliest time at which the dial of an accepted connection can
// have returned. The connection must have sent nothing. The zero time means any.
func DialedSince(socket syscall.RawConn) (since time.Time) {
	const longestHandshake = 3 * time.Minute
	_ = socket.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		// The socket was made at the handshake's end, which a full backlog or TCP_DEFER_ACCEPT puts off.
		handshake := time.Duration(info.Rtt) * time.Microsecond
		if info.Total_retrans > 0 {
			handshake = longestHandshake
		}
		since = time.Now().Add(-time.Duration(info.Last_data_sent)*time.Millisecond - handshake)
	})
	return since
}

// Linger returns what SetLinger was given for a socket, or -1.
func Linger(socket syscall.RawConn) int {
	seconds := -1
	_ = socket.Control(func(fd uintptr) {
		if l, err := unix.GetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER); err == nil && l.Onoff != 0 {
			seconds = int(l.Linger)
		}
	})
	return seconds
}

// Poll returns those of the events, such as unix.POLLIN, that a descriptor has now,
// with POLLERR and POLLHUP. It works under any limit on descriptors but zero.
func Poll(socket syscall.RawConn, events int16) (have int16) {
	_ = socket.Control(func(fd uintptr) {
		polled := []unix.PollFd{{Fd: int32(fd), Events: events}}
		for {
			if _, err := unix.Poll(polled, 0); err != unix.EINTR { //nolint:errorlint // a bare errno
				have = polled[0].Revents
				return
			}
		}
	})
	return have
}

// Readable reports whether a read or an accept would not wait.
func Readable(socket syscall.RawConn) bool { return Poll(socket, unix.POLLIN) != 0 }

// Duplicate returns a new descriptor for c, which does not survive exec.
func Duplicate(c syscall.Conn) (copied int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return -1, err
	}
	err = Control(raw, func(fd int) (err error) {
		copied, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return os.NewSyscallError("fcntl", err)
	})
	return copied, err
}

// NonBlockingFile replaces a file from package net with one whose Fd method leaves
// the mode alone. All copies of a socket share that mode, and an accept that blocks
// in the kernel cannot be called off.
func NonBlockingFile(f *os.File) (*os.File, error) {
	defer f.Close()
	fd, err := Duplicate(f)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// DescriptorsScarce reports whether the process has used most of its descriptors,
// judging by fd, which it has just been given and so is the lowest that was free.
func DescriptorsScarce(fd int) bool {
	var limit unix.Rlimit
	return unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(fd)+max(limit.Cur/16, 16) > limit.Cur
}

// IndexZone replaces the name in a zone with the interface's index.
func IndexZone(a netip.AddrPort) netip.AddrPort {
	if index := zoneIndex(a.Addr().Zone()); index != 0 {
		return netip.AddrPortFrom(a.Addr().WithZone(strconv.Itoa(index)), a.Port())
	}
	return a
}

// NameZone undoes IndexZone.
func NameZone(a netip.AddrPort) netip.AddrPort {
	if index, err := strconv.Atoi(a.Addr().Zone()); err == nil {
		if ifi, err := net.InterfaceByIndex(index); err == nil {
			return netip.AddrPortFrom(a.Addr().WithZone(ifi.Name), a.Port())
		}
	}
	return a
}
