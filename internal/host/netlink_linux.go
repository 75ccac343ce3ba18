package host

import (
	"encoding/binary"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// ask sends one netlink request and returns the body of its one reply. An error
// that the kernel answers with is a bare syscall.Errno.
func ask(protocol int, kind uint16, body []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	defer unix.Close(fd)

	msg := make([]byte, unix.NLMSG_HDRLEN, 1024)
	native.PutUint32(msg, uint32(unix.NLMSG_HDRLEN+len(body)))
	native.PutUint16(msg[4:], kind)
	native.PutUint16(msg[6:], unix.NLM_F_REQUEST)
	msg = append(msg, body...)
	if err := unix.Sendto(fd, msg, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, os.NewSyscallError("netlink send", err)
	}

	// The kernel has answered by the time that the send returns.
	msg = msg[:cap(msg)]
	n, from, err := unix.Recvfrom(fd, msg, 0)
	if err != nil {
		return nil, os.NewSyscallError("netlink receive", err)
	}
	if sender, ok := from.(*unix.SockaddrNetlink); !ok || sender.Pid != 0 || n < unix.NLMSG_HDRLEN+4 {
		return nil, errMalformed
	}
	reply := msg[unix.NLMSG_HDRLEN:n]
	if native.Uint16(msg[4:]) == unix.NLMSG_ERROR {
		return nil, syscall.Errno(-int32(native.Uint32(reply)))
	}
	return reply, nil
}

var errMalformed = os.NewSyscallError("netlink receive", unix.EBADMSG)

func appendAttr(b []byte, kind uint16, value []byte) []byte {
	b = native.AppendUint16(b, uint16(unix.SizeofRtAttr+len(value)))
	b = native.AppendUint16(b, kind)
	return append(b, value...)
}

// attrs yields the kind and value of each attribute in b.
func attrs(b []byte) func(yield func(uint16, []byte) bool) {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.SizeofRtAttr {
			n := int(native.Uint16(b))
			if n < unix.SizeofRtAttr || n > len(b) || !yield(native.Uint16(b[2:]), b[unix.SizeofRtAttr:n]) {
				return
			}
			b = b[min((n+3)&^3, len(b)):]
		}
	}
}
