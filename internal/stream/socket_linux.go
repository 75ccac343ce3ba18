package stream

import (
	"bytes"
	"errors"
	"io"
	"math"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// socket reaches the anchor without waiting, and whatever its deadlines are. It never changes.
type socket struct {
	syscall.RawConn
	receiver *receiver
}

// receiver holds the arguments and results of recv, so that reading makes no garbage. A
// program whose heap is near its limit would otherwise be killed where TCP's is not. It is
// for the holder of Stream.rmu.
type receiver struct {
	p        []byte
	flags, n int
	err      error
	call     func(fd uintptr)
}

func (r *receiver) receive(fd uintptr) {
	if r.flags == 0 {
		r.n, r.err = syscall.Read(int(fd), r.p)
	} else {
		r.n, r.err = recv(fd, r.p, r.flags|unix.MSG_DONTWAIT)
	}
}

func (s socket) call(f func(fd int) (int, error)) (n int, err error) {
	if ctlErr := s.Control(func(fd uintptr) { n, err = f(int(fd)) }); ctlErr != nil {
		return 0, bare(ctlErr)
	}
	return outcomeOf(n, err)
}

func outcomeOf(n int, err error) (int, error) {
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		err = errWouldBlock
	}
	return max(n, 0), err
}

func (s socket) recv(p []byte, flags int) (int, error) {
	r := s.receiver
	if r.p, r.flags = p, flags; r.call == nil {
		r.call = r.receive
	}
	err := s.Control(r.call)
	r.p = nil
	switch {
	case err != nil:
		return 0, bare(err)
	case r.n == 0 && r.err == nil:
		return 0, io.EOF
	}
	return outcomeOf(r.n, r.err)
}

// receive takes bytes that are known to be there. Only a read, and no recv, tells the race
// detector that it comes after the peer's Write.
func (s socket) receive(p []byte) (int, error) { return s.recv(p, 0) }

// untouched is the buffer of a call with MSG_TRUNC, to which TCP copies nothing.
var untouched [256 << 10]byte

// count returns what a large read would, but leaves the bytes. It takes an error.
func (s socket) count() (int, error) { return s.recv(untouched[:], unix.MSG_PEEK|unix.MSG_TRUNC) }

// peek and discard leave an error in place.
func (s socket) peek(p []byte) (n int) {
	if len(p) > 0 && s.hasBytes() {
		n, _ = s.recv(p, unix.MSG_PEEK)
	}
	return n
}

// discard drops up to n bytes, which must be there.
func (s socket) discard(n int) int {
	n, _ = s.recv(untouched[:min(n, len(untouched))], unix.MSG_TRUNC)
	return n
}

func (s socket) hasBytes() bool {
	failed, _ := s.trouble()
	return !failed || s.waiting() > 0
}

func (s socket) send(p []byte) (int, error) {
	return s.call(func(fd int) (int, error) {
		return unix.SendmsgN(fd, p, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	})
}

// waiting counts the bytes that have arrived.
func (s socket) waiting() int {
	n, _ := s.call(func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCINQ) })
	return n
}

// unsent counts the bytes that the peer's kernel has not acknowledged, and may yet.
func (s socket) unsent() int {
	n, _ := s.call(func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCOUTQ) })
	if failed, _ := s.trouble(); failed {
		return 0
	}
	return n
}

// trouble leaves the error in place.
func (s socket) trouble() (failed, hungUp bool) {
	events := host.Poll(s, 0)
	return events&unix.POLLERR != 0, events&unix.POLLHUP != 0
}

// inode is zero once the socket is closed.
func (s socket) inode() (inode uint64) {
	_ = s.Control(func(fd uintptr) { inode = host.SocketInode(int(fd)) })
	return inode
}

func (s socket) peerEnded() bool {
	at, err := host.TCPOffsets(s, false)
	return err == nil && at.PeerEnded
}

// hasTaken reports whether the socket is open for writing, and has been given just n bytes.
func (s socket) hasTaken(n uint64) (has bool) {
	_ = s.Control(func(fd uintptr) { has = hasTaken(int(fd), n) })
	return has
}

// endTaken reports whether the peer's FIN has come and been read. Until then it takes memory.
func (s socket) endTaken() bool {
	if host.Poll(s, unix.POLLRDHUP)&(unix.POLLRDHUP|unix.POLLERR) != unix.POLLRDHUP || !s.peerEnded() {
		return false
	}
	held, err := s.call(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MEMINFO) })
	return err == nil && held == 0
}

// countPeeks reports whether the kernel has begun to, which it does by moving them along.
func (s socket) countPeeks() bool {
	return host.Control(s, func(fd int) error {
		if at, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF); err != nil || at >= 0 {
			return errors.ErrUnsupported
		}
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0)
	}) == nil
}

// stopCountingPeeks returns how many bytes they have had.
func (s socket) stopCountingPeeks() int {
	n, _ := s.call(func(fd int) (int, error) {
		defer func() { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF, -1) }()
		return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF)
	})
	return n
}

// pastUrgent runs f while the kernel counts all the bytes that wait. It would stop at an urgent one.
func (s socket) pastUrgent(f func()) {
	_ = s.Control(func(fd uintptr) {
		if inline, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_OOBINLINE); err == nil && inline == 0 {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
			defer func() { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_OOBINLINE, 0) }()
		}
		f()
	})
}

// readShut reports whether our own end has shut its reading down.
func (s socket) readShut() bool {
	return host.Poll(s, unix.POLLRDHUP)&unix.POLLRDHUP != 0 && !s.peerEnded()
}

// changesBytes reports whether the socket has an option that acts on the bytes which pass
// it: on when they wake a reader, on what a peek gives, on their rate, or on their form.
func (s socket) changesBytes() (changes bool) {
	_ = s.Control(func(fd uintptr) {
		beyond := func(name, usual int) bool {
			value, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, name)
			return err == nil && value > usual
		}
		protocol, _ := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_ULP)
		changes = beyond(unix.SO_RCVLOWAT, 1) || beyond(unix.SO_PEEK_OFF, -1) || beyond(unix.SO_MAX_PACING_RATE, -1) || protocol == "tls"
	})
	return changes
}

func (s socket) sendBuffer() int {
	size, _ := s.call(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF) })
	return size
}

// widestBuffer is as far as the kernel's tuning takes a send buffer, with the host's usual limits.
const widestBuffer = 4 << 20

// widen grows the send buffer as traffic would have, so that bytes which leave a link cost no slack.
// It does nothing if the program has set the size, or before Linux 5.14.
func (s socket) widen() {
	_ = s.Control(func(fd uintptr) {
		locks, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK)
		size := withinLimit(widestBuffer, "ipv4/tcp_wmem")
		if err == nil && locks&unix.SOCK_SNDBUF_LOCK == 0 && s.sendBuffer() < size {
			setSendBuffer(int(fd), size/2) // the kernel doubles it
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks)
		}
	})
}

// canHold reports whether the kernel would take n more bytes, if need be by withRoom. It needs
// some of the buffer for itself.
func (s socket) canHold(n int) (can bool) {
	try := func() { can = s.unsent()+n <= s.sendBuffer()/4*3 }
	if try(); !can {
		s.withRoom(n, try)
	}
	return can
}

// growSendBuffer makes room for n more bytes, as far as the host allows.
func (s socket) growSendBuffer(n int) {
	size := min(s.unsent()+n+scratchLen, math.MaxInt32/2)
	_ = s.Control(func(fd uintptr) { setSendBuffer(int(fd), size) })
}

// withRoom runs f while the send buffer has room for n more bytes. Before Linux 5.14 it
// then stays so large, as the kernel's tuning cannot be started again.
func (s socket) withRoom(n int, f func()) {
	_ = s.Control(func(number uintptr) {
		fd := int(number)
		size := s.sendBuffer()
		locks, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
		s.growSendBuffer(n)
		if limit, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT); unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, math.MaxInt32) == nil {
			defer func() { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, limit) }()
		}
		f()
		if err != nil || s.sendBuffer() == size {
			return
		}
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size/2) != nil {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size/2)
		}
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks)
	})
}

func setSendBuffer(fd, size int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) == nil {
		return
	}
	// The kernel's own tuning goes past the limit on ours, which it doubles.
	size = withinLimit(size, "core/wmem_max")
	if have, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF); size > have/2 {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	}
}

// withinLimit holds size to the last number of one of the kernel's network settings.
func withinLimit(size int, setting string) int {
	text, _ := os.ReadFile("/proc/sys/net/" + setting)
	text = bytes.TrimSpace(text)
	if limit, err := strconv.Atoi(string(text[bytes.LastIndexByte(text, '\t')+1:])); err == nil {
		return min(size, limit)
	}
	return size
}

// ackAtOnce stops the kernel from keeping acknowledgements for an answer that will not pass it.
// Nagle's rule would hold the peer's next small write up for those.
func (s socket) ackAtOnce() {
	_ = s.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
}

// shutRead works on a socket that has no connection too, though the kernel then gives an error.
func (s socket) shutRead() {
	_ = s.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RD) })
}

// dissolve resets the connection and keeps the socket, on which every read then fails.
func (s socket) dissolve() { _ = s.Control(host.Dissolve) }
