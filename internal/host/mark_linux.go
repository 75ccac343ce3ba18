package host

import (
	"cmp"
	"os"
	"syscall"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

// Mark is a sign on a TCP socket that only its holder can set, and that any process
// in its namespace can look up. It costs no descriptor and changes nothing on the
// wire, since it is made of multicast options, which TCP ignores.
type Mark uint8

// The marks.
const (
	Unmarked Mark = iota

	// MarkAnchor clears IP_MULTICAST_ALL. The connection can move to shared memory.
	MarkAnchor

	// MarkVisit clears IP_MULTICAST_LOOP too. The connection only shows that the
	// firewall lets its dialer through, and is not for Accept.
	MarkVisit
)

// SetMark marks a socket. That fails for MPTCP.
func SetMark(socket syscall.RawConn, m Mark) (err error) {
	ctlErr := socket.Control(func(fd uintptr) {
		if err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0); err == nil && m == MarkVisit {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, 0)
		}
	})
	return cmp.Or(ctlErr, os.NewSyscallError("setsockopt", err))
}

// markIn decodes the first byte of struct inet_diag_sockopt, whose fifth and
// seventh bit fields are those two options.
func markIn(fields byte) Mark {
	loop, all := byte(1<<4), byte(1<<6)
	if cpu.IsBigEndian {
		loop, all = 1<<3, 1<<1
	}
	switch {
	case fields&all != 0:
		return Unmarked
	case fields&loop != 0:
		return MarkAnchor
	}
	return MarkVisit
}
