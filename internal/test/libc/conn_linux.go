//go:build shimmed

package libc

/*
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

static int at(int fd, int port, int listens) {
	struct sockaddr_in a = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
	if (!listens) return connect(fd, (struct sockaddr *)&a, sizeof a);
	return bind(fd, (struct sockaddr *)&a, sizeof a) || listen(fd, 16) ? -1 : 0;
}

static int take(int fd) { return accept(fd, 0, 0); }
*/
import "C"

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/sdpnet/sdpnet"
)

// Listener accepts on loopback.
type Listener struct {
	fd   C.int
	addr *net.TCPAddr
}

// Listen takes any port.
func Listen() (*Listener, error) {
	fd := C.socket(C.AF_INET, C.SOCK_STREAM, 0)
	if failed, err := C.at(fd, 0, 1); failed != 0 {
		return nil, err
	}
	sa, err := syscall.Getsockname(int(fd))
	if err != nil {
		return nil, err
	}
	return &Listener{fd, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: sa.(*syscall.SockaddrInet4).Port}}, nil
}

// Addr is net.Listener's.
func (l *Listener) Addr() net.Addr { return l.addr }

// Close is net.Listener's.
func (l *Listener) Close() error {
	C.close(l.fd)
	return nil
}

// Accept is net.Listener's.
func (l *Listener) Accept() (net.Conn, error) {
	fd, err := C.take(l.fd)
	if fd < 0 {
		return nil, err
	}
	return newConn(fd)
}

// Dial connects to a port on loopback. If plain is set, the shim cannot mark the connection.
func Dial(to net.Addr, plain bool) (net.Conn, error) {
	fd := C.socket(C.AF_INET, C.SOCK_STREAM, 0)
	if plain {
		if err := syscall.SetsockoptInt(int(fd), syscall.IPPROTO_IP, syscall.IP_TTL, 255); err != nil {
			return nil, err
		}
	}
	if failed, err := C.at(fd, C.int(to.(*net.TCPAddr).Port), 0); failed != 0 {
		return nil, err
	}
	return newConn(fd)
}

// socket hides the methods by which package net would go round a conn.
type socket interface{ sdpnet.Conn }

// A conn leaves to a copy of its socket the options, and the errors of calls that come too late.
type conn struct {
	socket
	fd      C.int
	closed  atomic.Bool
	readBy  atomic.Pointer[time.Time]
	writeBy atomic.Pointer[time.Time]
}

func newConn(fd C.int) (net.Conn, error) {
	copied, err := syscall.Dup(int(fd))
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(copied), "")
	defer f.Close()
	c, err := net.FileConn(f) // which makes both non-blocking
	if err != nil {
		return nil, err
	}
	return &conn{socket: c.(*net.TCPConn), fd: fd}, nil
}

func (c *conn) failure(op string, err error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// retry polls briefly, so that it notices a new deadline.
func (c *conn) retry(op string, by *atomic.Pointer[time.Time], event C.short, call func() (C.ssize_t, error)) (int, error) {
	for {
		if t := by.Load(); t != nil && !t.IsZero() && time.Until(*t) <= 0 {
			return 0, c.failure(op, os.ErrDeadlineExceeded)
		}
		if n, err := call(); n >= 0 {
			return int(n), nil
		} else if !errors.Is(err, syscall.EAGAIN) {
			return 0, c.failure(op, os.NewSyscallError(op, err))
		}
		C.poll(&C.struct_pollfd{fd: c.fd, events: event}, 1, 2)
	}
}

func (c *conn) Read(p []byte) (int, error) {
	if c.closed.Load() || len(p) == 0 {
		return c.socket.Read(p)
	}
	n, err := c.retry("read", &c.readBy, C.POLLIN, func() (C.ssize_t, error) {
		n, err := C.read(c.fd, unsafe.Pointer(&p[0]), C.size_t(len(p)))
		return n, err
	})
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (c *conn) Write(p []byte) (done int, err error) {
	if c.closed.Load() || len(p) == 0 {
		return c.socket.Write(p)
	}
	for n := 0; done < len(p) && err == nil; done += n {
		n, err = c.retry("write", &c.writeBy, C.POLLOUT, func() (C.ssize_t, error) {
			n, err := C.send(c.fd, unsafe.Pointer(&p[done]), C.size_t(len(p)-done), C.MSG_NOSIGNAL)
			return n, err
		})
	}
	return done, err
}

func (c *conn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(struct{ io.Writer }{c}, r) }
func (c *conn) WriteTo(w io.Writer) (int64, error)  { return io.Copy(w, struct{ io.Reader }{c}) }

func (c *conn) shut(how C.int) error {
	if c.closed.Load() {
		return c.socket.CloseRead()
	}
	if failed, err := C.shutdown(c.fd, how); failed != 0 {
		return c.failure("close", os.NewSyscallError("shutdown", err))
	}
	return nil
}

func (c *conn) CloseRead() error  { return c.shut(C.SHUT_RD) }
func (c *conn) CloseWrite() error { return c.shut(C.SHUT_WR) }

func (c *conn) Close() error {
	err := c.socket.Close()
	if !c.closed.Swap(true) {
		C.close(c.fd)
	}
	return err
}

func (c *conn) SetDeadline(t time.Time) error {
	c.readBy.Store(&t)
	c.writeBy.Store(&t)
	return c.socket.SetDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.readBy.Store(&t)
	return c.socket.SetReadDeadline(t)
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.writeBy.Store(&t)
	return c.socket.SetWriteDeadline(t)
}
