package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// UnixConn is a Unix stream socket whose peer may be a stranger. Neither Read nor Close
// can be made to block by the descriptors that it is sent.
type UnixConn struct {
	file   *os.File
	raw    syscall.RawConn
	closed atomic.Bool
}

// NewUnixConn owns fd, which must not block.
func NewUnixConn(fd int) *UnixConn {
	// Otherwise a read would drop an urgent byte's descriptors, which no peek has shown.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
	c := &UnixConn{file: os.NewFile(uintptr(fd), "sdpnet")}
	c.raw, _ = c.file.SyscallConn() // fails only for a nil file
	return c
}

// Raw is for waiting and writing. Only [Receive] may read from it.
func (c *UnixConn) Raw() syscall.RawConn { return c.raw }

// Peer returns the process that made the other end.
func (c *UnixConn) Peer() (cred *unix.Ucred, err error) {
	err = Control(c.raw, func(fd int) (err error) {
		cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return os.NewSyscallError("getsockopt", err)
	})
	return cred, err
}

// SetDeadline is net.Conn's.
func (c *UnixConn) SetDeadline(t time.Time) error { return c.file.SetDeadline(t) }

// SetReadDeadline is net.Conn's.
func (c *UnixConn) SetReadDeadline(t time.Time) error { return c.file.SetReadDeadline(t) }

// Write is net.Conn's.
func (c *UnixConn) Write(p []byte) (int, error) { return c.file.Write(p) }

var errStrayDescriptor = fmt.Errorf("the peer sent a descriptor that was not expected: %w", unix.EPROTO)

// Read is net.Conn's, but fails if the bytes come with a descriptor.
func (c *UnixConn) Read(p []byte) (n int, err error) {
	fd := -1
	if stop := c.raw.Read(func(socket uintptr) bool {
		n, fd, err = Receive(int(socket), p)
		return !errors.Is(err, unix.EAGAIN)
	}); stop != nil {
		return 0, stop
	}
	switch {
	case fd >= 0:
		Discard(fd)
		return 0, errStrayDescriptor
	case err == nil && n == 0 && len(p) > 0:
		return 0, io.EOF
	}
	return n, err
}

// Close never waits. The peer sees it at once.
func (c *UnixConn) Close() error {
	if c.closed.Swap(true) {
		return net.ErrClosed
	}
	closeUnless(c.file, c.raw, func(fd int) bool {
		unread, err := unix.IoctlGetInt(fd, unix.SIOCINQ)
		return err != nil || int32(unread) != 0
	})
	return nil
}

// closeUnless shuts a socket down, so that nothing more can arrive. It then closes it,
// in the background if it holds anything.
func closeUnless(file *os.File, raw syscall.RawConn, holdsAnything func(fd int) bool) {
	risky := true
	_ = raw.Control(func(fd uintptr) { risky = unix.Shutdown(int(fd), unix.SHUT_RDWR) != nil || holdsAnything(int(fd)) })
	if risky {
		closeLater(file)
	} else {
		file.Close()
	}
}

// ErrNoRoom says that bytes came with a descriptor for which the process has no room.
var ErrNoRoom = os.NewSyscallError("receiving a descriptor", unix.EMFILE)

// Receive reads what is waiting on the socket of a [UnixConn], with at most one
// descriptor, or -1. The caller must pass that to [Discard] unless it knows it for harmless.
func Receive(socket int, p []byte) (n, fd int, err error) {
	// A peek takes a second hold on the descriptor, so the read does not let go of it last.
	oob := make([]byte, unix.CmsgSpace(4))
	n, oobLen, flags, _, err := unix.Recvmsg(socket, p, oob[:unix.CmsgLen(4)], unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if err != nil || n == 0 {
		return 0, -1, err
	}
	fd = -1
	if oobLen >= unix.CmsgLen(4) {
		header, data, _, _ := unix.ParseOneSocketControlMessage(oob)
		if fds, _ := unix.ParseUnixRights(&unix.SocketControlMessage{Header: header, Data: data}); len(fds) == 1 {
			fd = fds[0]
		}
	}
	switch {
	case flags&unix.MSG_CTRUNC == 0:
		_, _, err = unix.Recvfrom(socket, p[:n], unix.MSG_DONTWAIT)
	case fd >= 0:
		err = errStrayDescriptor
	default:
		if err = dropUnseen(socket, p[:n]); err == nil {
			return n, -1, ErrNoRoom
		}
	}
	if err != nil && fd >= 0 {
		Discard(fd)
	}
	if err != nil {
		return 0, -1, err
	}
	return n, fd, nil
}

// DialUnix connects to a name or a path. A failure of the connect itself is a bare errno.
func (ns Namespace) DialUnix(name string) (*UnixConn, error) {
	if ClosesStuck() {
		return nil, ErrClosesStuck
	}
	fd, err := ns.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return NewUnixConn(fd), nil
}

// UnixListener is a listening Unix stream socket at which strangers may call.
type UnixListener struct {
	file   *os.File
	raw    syscall.RawConn
	closed atomic.Bool
}

// ListenUnix takes a path, or an abstract name, which starts with "@".
func (ns Namespace) ListenUnix(name string) (*UnixListener, error) {
	if ClosesStuck() {
		return nil, ErrClosesStuck
	}
	fd, err := ns.takeName(unix.SOCK_STREAM, name)
	if err != nil {
		return nil, err
	}
	l := &UnixListener{file: os.NewFile(uintptr(fd), "sdpnet")}
	l.raw, _ = l.file.SyscallConn() // fails only for a nil file
	return l, nil
}

// Raw is for looking at the socket.
func (l *UnixListener) Raw() syscall.RawConn { return l.raw }

// Accept fails only once ctx has ended, which spoils l for later calls, or after Close.
// It leaves callers in the kernel's queue while descriptors are short or [ClosesStuck].
func (l *UnixListener) Accept(ctx context.Context) (*UnixConn, error) {
	defer context.AfterFunc(ctx, func() { _ = l.file.SetDeadline(time.Unix(1, 0)) })()
	for pause := time.Millisecond; !l.closed.Load() && ctx.Err() == nil; pause = min(2*pause, 100*time.Millisecond) {
		fd := -1
		_ = l.raw.Read(func(listening uintptr) bool { // fails as the loop ends
			var err error
			if !l.closed.Load() && !ClosesStuck() {
				fd, _, err = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			}
			return !errors.Is(err, unix.EAGAIN)
		})
		if fd >= 0 {
			return NewUnixConn(fd), nil
		}
		if !l.closed.Load() && ctx.Err() == nil {
			time.Sleep(pause)
		}
	}
	return nil, errors.Join(net.ErrClosed, ctx.Err())
}

// Close never waits. Callers are refused from then on, and the name is free unless some
// were waiting.
func (l *UnixListener) Close() error {
	if l.closed.Swap(true) {
		return net.ErrClosed
	}
	closeUnless(l.file, l.raw, func(fd int) bool {
		caller, _, err := unix.Accept4(fd, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if err == nil {
			NewUnixConn(caller).Close()
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return nil
}
