//go:build sdprun && linux

package main

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// socket is the program's own descriptor as a stream.Anchor, which never waits and never
// closes it. A copy would double the program's descriptors, and outlive a close that the
// shim does not see. So each use checks that the number still means this socket.
type socket struct {
	fd            int
	cookie        uint64
	local, remote net.Addr

	mu     sync.RWMutex
	closed bool
}

func newSocket(fd int, cookie uint64) (*socket, error) {
	local, err := unix.Getsockname(fd)
	if err != nil {
		return nil, err
	}
	remote, err := unix.Getpeername(fd)
	return &socket{fd: fd, cookie: cookie, local: addressOf(local), remote: addressOf(remote)}, err
}

func addressOf(sa unix.Sockaddr) net.Addr {
	var a netip.AddrPort
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		a = netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		a = netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return net.TCPAddrFromAddrPort(a)
}

func (s *socket) call(f func() error) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if cookie, _ := unix.GetsockoptUint64(s.fd, unix.SOL_SOCKET, unix.SO_COOKIE); s.closed || cookie != s.cookie {
		return net.ErrClosed
	}
	return f()
}

func (s *socket) Read(p []byte) (n int, err error) {
	err = s.call(func() error {
		if n, _, err = unix.Recvfrom(s.fd, p, unix.MSG_DONTWAIT); n == 0 && err == nil {
			return io.EOF
		}
		return err
	})
	return max(n, 0), err
}

func (s *socket) Write(p []byte) (n int, err error) {
	err = s.call(func() error {
		n, err = unix.SendmsgN(s.fd, p, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		return err
	})
	return max(n, 0), err
}

func (s *socket) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return nil
}

func (s *socket) CloseRead() error {
	return s.call(func() error { return unix.Shutdown(s.fd, unix.SHUT_RD) })
}

func (s *socket) CloseWrite() error {
	return s.call(func() error { return unix.Shutdown(s.fd, unix.SHUT_WR) })
}

func (s *socket) SetLinger(seconds int) error {
	var linger unix.Linger
	if seconds >= 0 {
		linger = unix.Linger{Onoff: 1, Linger: int32(seconds)}
	}
	return s.call(func() error { return unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &linger) })
}

func (s *socket) LocalAddr() net.Addr                   { return s.local }
func (s *socket) RemoteAddr() net.Addr                  { return s.remote }
func (*socket) SetDeadline(time.Time) error             { return nil }
func (*socket) SetReadDeadline(time.Time) error         { return nil }
func (*socket) SetWriteDeadline(time.Time) error        { return nil }
func (s *socket) SyscallConn() (syscall.RawConn, error) { return rawSocket{s}, nil }

type rawSocket struct{ *socket }

// Control holds no lock, as its callers nest. The stream has stopped calling by its Close.
func (r rawSocket) Control(f func(uintptr)) error {
	err := r.call(func() error { return nil })
	if err == nil {
		f(uintptr(r.fd))
	}
	return err
}

func (r rawSocket) Read(f func(uintptr) bool) error {
	done := false
	if err := r.Control(func(fd uintptr) { done = f(fd) }); done || err != nil {
		return err
	}
	return unix.EAGAIN
}

func (r rawSocket) Write(f func(uintptr) bool) error { return r.Read(f) }
