package host

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Listener identifies a listening TCP socket.
type Listener struct {
	Inode uint32
	UID   uint32 // of the user who made it, as our user namespace sees it
}

// The sizes of struct inet_diag_req_v2 and struct inet_diag_msg.
const (
	diagRequestLen = 56
	diagReplyLen   = 72
)

// FindListener returns the socket that would accept a connection from src to
// dst, if dst were local. Among sockets that share the port, it picks at random.
// ENOENT means that there is none, or that the kernel lacks tcp_diag.
func FindListener(src netip.Addr, dst netip.AddrPort) (Listener, error) {
	req := make([]byte, diagRequestLen)
	req[0], req[1] = family(dst.Addr()), unix.IPPROTO_TCP
	native.PutUint32(req[4:], 1<<unix.BPF_TCP_LISTEN)
	// The socket's own end comes first.
	binary.BigEndian.PutUint16(req[8:], dst.Port())
	copy(req[12:28], dst.Addr().AsSlice())
	copy(req[28:44], src.AsSlice())
	native.PutUint64(req[48:], ^uint64(0)) // any cookie

	// The lookup prefers an established connection that has the same ports.
	for range 8 {
		binary.BigEndian.PutUint16(req[10:], uint16(1+rand.N(32767)))
		reply, err := ask(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, req)
		if err != nil {
			return Listener{}, err
		}
		if len(reply) < diagReplyLen {
			return Listener{}, errMalformed
		}
		if reply[1] == unix.BPF_TCP_LISTEN {
			return Listener{UID: native.Uint32(reply[64:]), Inode: native.Uint32(reply[68:])}, nil
		}
	}
	return Listener{}, unix.ENOENT
}
