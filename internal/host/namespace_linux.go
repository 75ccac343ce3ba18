package host

import (
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Namespace is the network namespace in which to ask the kernel.
type Namespace uint64

// Here is the calling thread's namespace. It takes a new socket for each question.
const Here Namespace = 0

// ErrOtherNamespace says that a question cannot be asked on this thread.
var ErrOtherNamespace = errors.New("the socket belongs to another network namespace")

// NamespaceOf returns a socket's namespace. Before Linux 5.14 there is no telling,
// and it is taken to be the calling thread's.
func NamespaceOf(socket syscall.RawConn) (ns Namespace) {
	_ = socket.Control(func(fd uintptr) { ns = namespaceOf(int(fd)) })
	return ns
}

func namespaceOf(fd int) Namespace {
	cookie, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return Namespace(cookie)
}

// Socket makes a non-blocking socket in ns.
func (ns Namespace) Socket(domain, kind, protocol int) (int, error) {
	fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if ns != Here && namespaceOf(fd) != ns {
		unix.Close(fd)
		return -1, ErrOtherNamespace
	}
	return fd, nil
}

// tool is a kind of socket with which we ask the kernel.
type tool struct {
	ns                     Namespace
	domain, kind, protocol int
}

type descriptor int

func (d descriptor) Close() error { return unix.Close(int(d)) }

var tools Spares[tool, descriptor]

// use calls f with such a socket. f reports whether it is fit for another use.
func (t tool) use(f func(fd int) (reusable bool)) error {
	d, ok := tools.Take(t)
	if !ok {
		fd, err := t.ns.Socket(t.domain, t.kind, t.protocol)
		if err != nil {
			return err
		}
		d = descriptor(fd)
	}
	if f(int(d)) && t.ns != Here {
		tools.Give(t, d)
	} else {
		_ = d.Close()
	}
	return nil
}

// HasName reports whether a Unix datagram socket has the name.
func (ns Namespace) HasName(name string) (has bool, err error) {
	err = tool{ns, unix.AF_UNIX, unix.SOCK_DGRAM, 0}.use(func(fd int) bool {
		has = unix.Connect(fd, &unix.SockaddrUnix{Name: name}) == nil
		return true
	})
	return has, err
}

// PutUpName takes a name for HasName to find, until it is closed. It receives nothing.
func (ns Namespace) PutUpName(name string) (io.Closer, error) {
	fd, err := ns.takeName(unix.SOCK_DGRAM, name)
	if err != nil {
		return nil, err
	}
	return descriptor(fd), nil
}

// takeName binds a Unix socket of that kind to a name, and has a stream socket
// listen. A datagram socket receives nothing.
func (ns Namespace) takeName(kind int, name string) (int, error) {
	fd, err := ns.Socket(unix.AF_UNIX, kind, 0)
	if err != nil {
		return -1, err
	}
	if kind == unix.SOCK_DGRAM {
		err = unix.Shutdown(fd, unix.SHUT_RD)
	}
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrUnix{Name: name})
	}
	if err == nil && kind == unix.SOCK_STREAM {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err != nil {
		unix.Close(fd)
		return -1, os.NewSyscallError("bind", err)
	}
	return fd, nil
}
