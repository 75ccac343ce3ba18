package sdpnet

import (
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/stream"
)

// anchoredConn is a TCP connection whose stream can move. Its options are those
// of the socket.
type anchoredConn struct {
	handle
	stream *stream.Stream
	tcp    *net.TCPConn
}

var _ syscall.Conn = (*anchoredConn)(nil)

func newAnchoredConn(tcp *net.TCPConn, s *stream.Stream, network string, shmMiss error) *anchoredConn {
	c := &anchoredConn{stream: s, tcp: tcp}
	c.network, c.local, c.remote, c.shmMiss = network, tcp.LocalAddr(), tcp.RemoteAddr(), shmMiss
	c.open(s, s, s.Offered())
	return c
}

func (c *anchoredConn) SetNoDelay(noDelay bool) error  { return c.tcp.SetNoDelay(noDelay) }
func (c *anchoredConn) SetReadBuffer(bytes int) error  { return c.tcp.SetReadBuffer(bytes) }
func (c *anchoredConn) SetWriteBuffer(bytes int) error { return c.tcp.SetWriteBuffer(bytes) }
func (c *anchoredConn) SetKeepAlive(on bool) error     { return c.tcp.SetKeepAlive(on) }

func (c *anchoredConn) SetKeepAlivePeriod(d time.Duration) error {
	return c.tcp.SetKeepAlivePeriod(d)
}

func (c *anchoredConn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.tcp.SetKeepAliveConfig(config)
}

// MultipathTCP is *net.TCPConn's.
func (c *anchoredConn) MultipathTCP() (bool, error) { return c.tcp.MultipathTCP() }

// File moves the stream back to TCP for good, and returns a copy of the socket. It
// fails if the socket could not give all of the stream's unread bytes.
func (c *anchoredConn) File() (*os.File, error) {
	defer runtime.KeepAlive(c)
	if err := c.stream.Detach(); err != nil {
		return nil, c.opError("file", "dup", err)
	}
	return c.tcp.File()
}

// SyscallConn is *net.TCPConn's. Bytes that are read or written through it are the
// stream's.
func (c *anchoredConn) SyscallConn() (syscall.RawConn, error) { return rawConn{c}, nil }

type rawConn struct{ c *anchoredConn }

func (r rawConn) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.c)
	if err := r.c.stream.RawControl(f); err != nil {
		return &net.OpError{Op: "raw-control", Net: r.c.network, Addr: r.c.local, Err: err}
	}
	return nil
}

func (r rawConn) Read(f func(fd uintptr) bool) error {
	defer runtime.KeepAlive(r.c)
	return r.c.opError("raw-read", "read", r.c.stream.RawRead(f))
}

func (r rawConn) Write(f func(fd uintptr) bool) error {
	defer runtime.KeepAlive(r.c)
	return r.c.opError("raw-write", "write", r.c.stream.RawWrite(f))
}
