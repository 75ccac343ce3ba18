package shm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// What the bytes on a trunk's socket mean, after the handshake.
const (
	tokenRing    = 'r'
	tokenSegment = 's' // comes with a descriptor
)

// maxRingsPerDrain is the most rings that may lie unread in a socket. The netpoller
// is edge-triggered and needs no read, and each read would wake the peer's
// netpoller to say that it can write.
const maxRingsPerDrain = 32

// ringCharge is a generous guess at what one ring takes of a send buffer.
const ringCharge = 4 << 10

// socket is a non-blocking descriptor in the runtime's poller.
type socket struct {
	fd   int // valid until file is closed
	file *host.UnixConn
	raw  syscall.RawConn

	// ringsPerDrain is how many rings may lie unread. The peer's send buffer, which
	// has the same default as ours, must hold them.
	ringsPerDrain uint32

	retrying atomic.Bool // a goroutine will ring
}

func newSocket(file *host.UnixConn) *socket {
	raw, fd := file.Raw(), -1
	_ = raw.Control(func(n uintptr) { fd = int(n) })
	buffer, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF) // if unknown, every ring is read
	return &socket{fd: fd, file: file, raw: raw, ringsPerDrain: uint32(min(max(buffer/ringCharge, 1), maxRingsPerDrain))}
}

// ring wakes whoever waits on the other end. The caller has cleared the word that
// asked for it, so nobody else will: a ring that fails is tried again until it
// goes through or the socket ends.
func (s *socket) ring() {
	if !rang(s.fd) && !s.retrying.Swap(true) {
		go s.retryRing()
	}
}

// rang rings, and reports whether that went through or nobody is left to hear it.
func rang(fd int) bool {
	errno := sendRing(fd)
	return errno == 0 || errno == unix.EPIPE || errno == unix.ECONNRESET
}

func (s *socket) retryRing() {
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		time.Sleep(pause)
		s.retrying.Store(false)
		done := true
		_ = s.raw.Control(func(fd uintptr) { done = rang(int(fd)) }) // fails once the socket is closed
		if done || s.retrying.Swap(true) {
			return
		}
	}
}

// receiveFull fills p, waiting until the socket's deadline. The descriptor that came
// with it, if any, is as host.Receive's.
func (s *socket) receiveFull(p []byte) (fd int, err error) {
	fd = -1
	waitErr := s.raw.Read(func(uintptr) bool {
		for len(p) > 0 {
			var n, got int
			if n, got, err = host.Receive(s.fd, p); errors.Is(err, unix.EAGAIN) {
				return false
			}
			if fd < 0 {
				fd = got
			} else if got >= 0 {
				host.Discard(got)
				err = fmt.Errorf("the peer sent a second descriptor: %w", unix.EPROTO)
			}
			if err == nil && n == 0 {
				err = io.ErrUnexpectedEOF
			}
			if err != nil {
				break
			}
			p = p[n:]
		}
		return true
	})
	if waitErr != nil {
		err = waitErr
	}
	if err != nil && fd >= 0 {
		host.Discard(fd)
		fd = -1
	}
	return fd, err
}

// send writes a short message, with a descriptor unless fd is negative. It does
// not wait: only a peer that has stopped reading lets the socket fill.
func send(sock int, p []byte, fd int) error {
	var oob []byte
	if fd >= 0 {
		oob = unix.UnixRights(fd)
	}
	return os.NewSyscallError("sendmsg", unix.Sendmsg(sock, p, oob, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL))
}

// isUnixStream reports whether the peer's descriptor can serve as a bell.
func isUnixStream(fd int) bool {
	domain, err1 := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	kind, err2 := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	return err1 == nil && err2 == nil && domain == unix.AF_UNIX && kind == unix.SOCK_STREAM
}
