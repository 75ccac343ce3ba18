package host

import (
	"encoding/binary"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// replyBuffer has room for a request, and for the reply to any of ours.
type replyBuffer [1024]byte

// ask sends one netlink request and returns the body of its one reply. An error
// that the kernel answers with is a bare syscall.Errno.
func (ns Namespace) ask(protocol int, kind uint16, body []byte, buf *replyBuffer) (reply []byte, err error) {
	native.PutUint32(buf[:], uint32(unix.NLMSG_HDRLEN+len(body)))
	native.PutUint16(buf[4:], kind)
	native.PutUint16(buf[6:], unix.NLM_F_REQUEST)
	n := unix.NLMSG_HDRLEN + copy(buf[unix.NLMSG_HDRLEN:], body)

	// Only the kernel and the network's administrator can send to such a socket.
	noSocket := tool{ns, unix.AF_NETLINK, unix.SOCK_RAW, protocol}.use(func(fd int) bool {
		if _, err = unix.Write(fd, buf[:n]); err == nil {
			n, err = unix.Read(fd, buf[:]) // the kernel has answered by the time that the write returns
		}
		return err == nil
	})
	switch {
	case noSocket != nil:
		return nil, noSocket
	case err != nil:
		return nil, os.NewSyscallError("netlink", err)
	case n < unix.NLMSG_HDRLEN+4:
		return nil, errMalformed
	}
	reply = buf[unix.NLMSG_HDRLEN:n]
	if native.Uint16(buf[4:]) == unix.NLMSG_ERROR {
		return nil, syscall.Errno(-int32(native.Uint32(reply)))
	}
	return reply, nil
}

var errMalformed = os.NewSyscallError("netlink", unix.EBADMSG)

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
