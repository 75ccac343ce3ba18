package host

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Socket describes a TCP socket.
type Socket struct {
	Cookie uint64
	Inode  uint32 // zero while no process has it, as before Accept
	UID    uint32 // of the user who made or accepted it, as our user namespace sees it
	V6Only bool

	Unacked uint32 // bytes that a connection has been given, and that its peer may lack

	// MayBeVisit is false if the socket lacks the sign of [MarkVisit]. Before Linux
	// 5.10 there is no telling.
	MayBeVisit bool

	listening bool
}

// The sizes of struct inet_diag_req_v2 and struct inet_diag_msg, and the numbers of
// the attributes that we read.
const (
	diagRequestLen = 56
	diagReplyLen   = 72

	diagV6Only  = 11
	diagOptions = 22
)

// FindListener returns the socket that would accept a connection from src to
// dst, if dst were local. Among sockets that share the port, it picks at random.
// ENOENT means that there is none, or that the kernel lacks tcp_diag.
func (ns Namespace) FindListener(src netip.Addr, dst netip.AddrPort) (Socket, error) {
	// The lookup prefers a connection that has the same ports.
	for range 8 {
		s, err := ns.lookUp(dst, netip.AddrPortFrom(src, uint16(1+rand.N(32767))))
		if err != nil || s.listening {
			return s, err
		}
	}
	return Socket{}, unix.ENOENT
}

// FindConnected returns the socket whose own address is local, and whose peer's is
// remote. ENOENT means that there is none.
func (ns Namespace) FindConnected(local, remote netip.AddrPort) (Socket, error) {
	s, err := ns.lookUp(local, remote)
	if err == nil && s.listening {
		return Socket{}, unix.ENOENT
	}
	return s, err
}

// lookUp returns the socket that would receive a segment from remote to local.
func (ns Namespace) lookUp(local, remote netip.AddrPort) (s Socket, err error) {
	var req [diagRequestLen]byte
	req[0], req[1] = family(local.Addr().Unmap()), unix.IPPROTO_TCP
	native.PutUint32(req[4:], ^uint32(0)) // any state
	binary.BigEndian.PutUint16(req[8:], local.Port())
	binary.BigEndian.PutUint16(req[10:], remote.Port())
	copy(req[12:28], local.Addr().Unmap().AsSlice())
	copy(req[28:44], remote.Addr().Unmap().AsSlice())
	native.PutUint64(req[48:], ^uint64(0)) // any cookie

	var buf replyBuffer
	reply, err := ns.ask(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, req[:], &buf)
	if err != nil {
		return s, err
	}
	if len(reply) < diagReplyLen {
		return s, errMalformed
	}
	s = Socket{
		Cookie:     uint64(native.Uint32(reply[44:])) | uint64(native.Uint32(reply[48:]))<<32,
		UID:        native.Uint32(reply[64:]),
		Unacked:    native.Uint32(reply[60:]),
		Inode:      native.Uint32(reply[68:]),
		MayBeVisit: true,
		listening:  reply[1] == unix.BPF_TCP_LISTEN,
	}
	for kind, value := range attrs(reply[diagReplyLen:]) {
		switch {
		case len(value) == 0:
		case kind == diagV6Only:
			s.V6Only = value[0] != 0
		case kind == diagOptions:
			s.MayBeVisit = showsVisit(value[0])
		}
	}
	return s, nil
}
