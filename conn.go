package sdpnet

import (
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/sdp"
)

// Conn is what every connection on our networks offers, whatever its transport.
// *net.TCPConn satisfies it, and the methods mean what they do there.
type Conn interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
	SetNoDelay(noDelay bool) error
	SetKeepAlive(keepalive bool) error
	SetKeepAlivePeriod(d time.Duration) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetLinger(sec int) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

var (
	_ Conn = (*net.TCPConn)(nil)
	_ Conn = (*conn)(nil)
)

// conn is a connection on a fast path. Only the user refers to it, so that the
// garbage collector can close it. It must never offer NetConn or SyscallConn:
// whatever used them would go around the stream.
type conn struct {
	stream *sdp.Conn
	*connState
	cleanup runtime.Cleanup
}

// connState is the part of a conn that outlives it.
type connState struct {
	record        inspect.ConnRecord
	network       string
	local, remote net.Addr
	shmMiss       error // why not shared memory, on RDMA

	keepAliveOff  atomic.Bool
	keepAliveIdle atomic.Int64

	addrs [2]net.TCPAddr // what local and remote point to, unless they are Unix
	ips   [2][16]byte
}

const defaultKeepAlive = 15 * time.Second

// newConn wraps c, which has TCP addresses.
func newConn(c cm.Conn, network string) *conn {
	s := &connState{network: network}
	s.local, s.remote = s.tcpAddr(0, c.Local), s.tcpAddr(1, c.Remote)
	return s.wrap(c)
}

func (s *connState) tcpAddr(i int, a netip.AddrPort) *net.TCPAddr {
	s.ips[i] = a.Addr().As16()
	ip := s.ips[i][:]
	if a.Addr().Is4() {
		ip = ip[12:]
	}
	s.addrs[i] = net.TCPAddr{IP: ip, Port: int(a.Port()), Zone: a.Addr().Zone()}
	return &s.addrs[i]
}

func (s *connState) wrap(c cm.Conn) *conn {
	s.keepAliveIdle.Store(int64(defaultKeepAlive))
	s.record = inspect.ConnRecord{Source: c.Stream, RDMA: c.RDMA, Local: s.local, Remote: s.remote}
	s.record.Add()
	w := &conn{stream: c.Stream, connState: s}
	w.cleanup = runtime.AddCleanup(w, closeForgotten, s)
	return w
}

func closeForgotten(s *connState) {
	go func() { // Close may wait, and cleanups must not
		if s.record.Source.(*sdp.Conn).Close() == nil {
			s.record.Remove()
		}
	}()
}

func (c *conn) transport() Transport {
	if c.record.RDMA {
		return RDMA
	}
	return SHM
}

// opError is the one place where the engine's errors become package net's.
func (c *conn) opError(op, call string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: c.remote, Err: syscallError(call, err)}
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	if err != nil && !isEOF(err) {
		err = c.opError("read", "read", err)
	}
	runtime.KeepAlive(c)
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	n, err := c.stream.Write(p)
	if err != nil {
		err = c.opError("write", "write", err)
	}
	runtime.KeepAlive(c)
	return n, err
}

func (c *conn) Close() error {
	if err := c.stream.Close(); err != nil {
		return c.opError("close", "close", err)
	}
	c.cleanup.Stop()
	c.record.Remove()
	runtime.KeepAlive(c)
	return nil
}

func (c *conn) CloseRead() error  { return c.opError("close", "shutdown", c.stream.CloseRead()) }
func (c *conn) CloseWrite() error { return c.opError("close", "shutdown", c.stream.CloseWrite()) }

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }

// setError has the local address alone, as package net's does.
func (c *conn) setError(err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: "set", Net: c.network, Addr: c.local, Err: err}
}

func (c *conn) SetDeadline(t time.Time) error { return c.setError(c.stream.SetDeadline(t)) }

func (c *conn) SetReadDeadline(t time.Time) error {
	return c.setError(c.stream.SetReadDeadline(t))
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	return c.setError(c.stream.SetWriteDeadline(t))
}

func (c *conn) SetReadBuffer(bytes int) error { return c.setError(c.stream.SetReadBuffer(bytes)) }

// SetWriteBuffer has nothing to size: written bytes are at the peer already.
func (c *conn) SetWriteBuffer(int) error { return c.setError(c.applyKeepAlive()) }

func (c *conn) SetNoDelay(noDelay bool) error {
	return c.opError("set", "setsockopt", c.stream.SetNoDelay(noDelay))
}

func (c *conn) SetLinger(sec int) error {
	return c.opError("set", "setsockopt", c.stream.SetLinger(sec))
}

func (c *conn) SetKeepAlive(keepalive bool) error {
	c.keepAliveOff.Store(!keepalive)
	return c.opError("set", "setsockopt", c.applyKeepAlive())
}

func (c *conn) SetKeepAlivePeriod(d time.Duration) error {
	if d == 0 {
		d = defaultKeepAlive
	}
	if d > 0 {
		c.keepAliveIdle.Store(int64(d))
	}
	return c.opError("set", "setsockopt", c.applyKeepAlive())
}

// SetKeepAliveConfig uses Enable and Idle. The adapter does its own retries.
func (c *conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	c.keepAliveOff.Store(!config.Enable)
	return c.SetKeepAlivePeriod(config.Idle)
}

func (c *conn) applyKeepAlive() error {
	if c.keepAliveOff.Load() {
		return c.stream.SetKeepAlive(0)
	}
	return c.stream.SetKeepAlive(time.Duration(c.keepAliveIdle.Load()))
}

// startKeepAlive applies the fields of a Dialer or ListenConfig as package net does.
func (c *conn) startKeepAlive(period time.Duration, config net.KeepAliveConfig) {
	if !config.Enable {
		config = net.KeepAliveConfig{Enable: period >= 0, Idle: period}
	}
	if c.record.RDMA {
		_ = c.SetKeepAliveConfig(config) // fails only once closed
	}
}
