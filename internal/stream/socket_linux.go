package stream

import (
	"errors"
	"io"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// These reach the anchor without waiting, and whatever its deadlines are.

// withoutWaiting runs a system call on the anchor.
func withoutWaiting(raw syscall.RawConn, call func(fd int) (int, error)) (n int, err error) {
	if ctlErr := raw.Control(func(fd uintptr) { n, err = call(int(fd)) }); ctlErr != nil {
		return 0, bare(ctlErr)
	}
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		err = errWouldBlock
	}
	return max(n, 0), err
}

func receiveNow(raw syscall.RawConn, p []byte) (int, error) {
	n, err := withoutWaiting(raw, func(fd int) (int, error) {
		n, _, err := unix.Recvfrom(fd, p, unix.MSG_DONTWAIT)
		return n, err
	})
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func sendNow(raw syscall.RawConn, p []byte) (int, error) {
	return withoutWaiting(raw, func(fd int) (int, error) {
		return unix.SendmsgN(fd, p, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	})
}

// waiting counts the bytes that a read would give.
func waiting(raw syscall.RawConn) int {
	n, _ := withoutWaiting(raw, func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCINQ) })
	return n
}

// unsent counts the bytes that the peer's kernel has not acknowledged.
func unsent(raw syscall.RawConn) int {
	n, _ := withoutWaiting(raw, func(fd int) (int, error) { return unix.IoctlGetInt(fd, unix.SIOCOUTQ) })
	return n
}

// hasError reports whether the connection has failed. It leaves the error in place.
func hasError(raw syscall.RawConn) bool { return host.Poll(raw, 0)&unix.POLLERR != 0 }

// discardInput drops the bytes that are waiting now.
func discardInput(raw syscall.RawConn) {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	for left := waiting(raw); left > 0; {
		n, err := receiveNow(raw, scratch[:])
		if left -= n; err != nil {
			return
		}
	}
}

// dissolve resets the connection and keeps the socket.
func dissolve(raw syscall.RawConn) { _ = raw.Control(host.Dissolve) }
