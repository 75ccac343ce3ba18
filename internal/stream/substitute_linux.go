package stream

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// substitute is a socket pair. A caller that reads through the descriptor is lent
// one end, after we have put the stream's next bytes in at the other.
type substitute struct{ lent, ours int }

func (p substitute) Close() error {
	unix.Close(p.ours)
	return unix.Close(p.lent)
}

var substitutes host.Spares[struct{}, substitute]

// offer calls f with a socket that holds bytes, and then end if that is not nil. It
// returns what f made of them.
func offer(bytes []byte, end error, f func(fd uintptr) bool) (o outcome, err error) {
	p, ok := substitutes.Take(struct{}{})
	if !ok {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return o, os.NewSyscallError("socketpair", err)
		}
		p = substitute{fds[0], fds[1]}
	}
	loaded := 0
	if len(bytes) > 0 {
		if loaded, err = unix.Write(p.ours, bytes); err != nil {
			_ = p.Close()
			return o, os.NewSyscallError("write", err)
		}
	}
	if end != nil && loaded == len(bytes) {
		return offerLast(p, loaded, end, f), nil
	}
	if o.done = f(uintptr(p.lent)); loaded > 0 {
		o.taken = loaded - takeBack(p.lent)
	}
	substitutes.Give(struct{}{}, p)
	return o, nil
}

func offerLast(p substitute, loaded int, end error, f func(fd uintptr) bool) (o outcome) {
	defer unix.Close(p.lent)
	if !errors.Is(end, io.EOF) {
		_, _ = unix.Write(p.lent, []byte{0}) // a close with this unread is a reset
	}
	unix.Close(p.ours)
	o.done = f(uintptr(p.lent))
	pending, err := unix.GetsockoptInt(p.lent, unix.SOL_SOCKET, unix.SO_ERROR)
	o.tookError, o.taken = err == nil && pending == 0, loaded-takeBack(p.lent)
	return o
}

// takeBack empties a socket, and returns how many bytes it held.
func takeBack(fd int) (left int) {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	for {
		n, _, err := unix.Recvfrom(fd, scratch[:], unix.MSG_DONTWAIT)
		if err != nil || n == 0 {
			return left
		}
		left += n
	}
}
