package sdpnet

import (
	"errors"
	"io"
	"net"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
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
	_ Conn = (*anchoredConn)(nil)
)

// carrier is what direct and anchored streams have in common.
type carrier interface {
	io.ReadWriteCloser
	stream.Lender
	WriteBuffers(bufs [][]byte) (int, error)
	CloseRead() error
	CloseWrite() error
	SetDeadline(t time.Time) error
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	SetLinger(seconds int) error
}

// handle gives a stream package net's addresses and errors. Only the user refers to
// it, so that the garbage collector can close it. It must never offer NetConn:
// whatever used that would go around the stream.
type handle struct {
	carrier carrier
	record  *status.ConnRecord // outlives the handle
	cleanup runtime.Cleanup

	network       string
	local, remote net.Addr
	shmMiss       error // why not shared memory, on RDMA
}

// open starts h, which is a field of a connection and has its addresses.
func (h *handle) open(c carrier, source status.Source, t config.Transport) {
	h.carrier = c
	h.record = &status.ConnRecord{Source: source, Transport: t, Local: h.local, Remote: h.remote}
	h.record.Add()
	h.cleanup = runtime.AddCleanup(h, forgotten.close, forgotten{c, h.record})
}

// forgotten is what is left of a handle that the program has dropped without Close.
type forgotten struct {
	carrier carrier
	record  *status.ConnRecord
}

func (f forgotten) close() {
	go func() { // Close may wait, and cleanups must not
		if f.carrier.Close() == nil {
			f.record.Remove()
		}
	}()
}

// opError is the one place where a stream's errors become package net's.
func (h *handle) opError(op, call string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: h.network, Source: h.local, Addr: h.remote, Err: syscallError(call, err)}
}

func (h *handle) Read(p []byte) (int, error) {
	n, err := h.carrier.Read(p)
	if err != nil && !isEOF(err) {
		err = h.opError("read", "read", err)
	}
	runtime.KeepAlive(h)
	return n, err
}

func (h *handle) Write(p []byte) (int, error) {
	n, err := h.carrier.Write(p)
	if err != nil {
		err = h.opError("write", "write", err)
	}
	runtime.KeepAlive(h)
	return n, err
}

func (h *handle) Close() error {
	err := h.carrier.Close()
	if !errors.Is(err, net.ErrClosed) {
		h.cleanup.Stop()
		h.record.Remove()
	}
	runtime.KeepAlive(h)
	return h.opError("close", "close", err)
}

func (h *handle) CloseRead() error  { return h.opError("close", "shutdown", h.carrier.CloseRead()) }
func (h *handle) CloseWrite() error { return h.opError("close", "shutdown", h.carrier.CloseWrite()) }

func (h *handle) LocalAddr() net.Addr  { return h.local }
func (h *handle) RemoteAddr() net.Addr { return h.remote }

// setError has the local address alone, as package net's does.
func (h *handle) setError(err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: "set", Net: h.network, Addr: h.local, Err: err}
}

func (h *handle) SetDeadline(t time.Time) error { return h.setError(h.carrier.SetDeadline(t)) }

func (h *handle) SetReadDeadline(t time.Time) error {
	return h.setError(h.carrier.SetReadDeadline(t))
}

func (h *handle) SetWriteDeadline(t time.Time) error {
	return h.setError(h.carrier.SetWriteDeadline(t))
}

func (h *handle) SetLinger(sec int) error {
	return h.opError("set", "setsockopt", h.carrier.SetLinger(sec))
}

// conn is a direct connection. It has no descriptor, and so no SyscallConn.
type conn struct {
	handle
	stream *sdp.Conn

	keepAliveOff  atomic.Bool
	keepAliveIdle atomic.Int64
}

const defaultKeepAlive = 15 * time.Second

// newConn wraps made, which has TCP addresses.
func newConn(made cm.Conn, network string) *conn {
	c := &conn{handle: handle{network: network, local: net.TCPAddrFromAddrPort(made.Local), remote: net.TCPAddrFromAddrPort(made.Remote)}}
	return c.start(made)
}

func newUnixConn(made cm.Conn, local, remote net.Addr) *conn {
	c := &conn{handle: handle{network: "unix", local: local, remote: remote}}
	return c.start(made)
}

func (c *conn) start(made cm.Conn) *conn {
	c.stream = made.Stream
	c.keepAliveIdle.Store(int64(defaultKeepAlive))
	t := config.SHM
	if made.RDMA {
		t = config.RDMA
	}
	c.open(made.Stream, status.Direct{Transport: t, Conn: made.Stream}, t)
	return c
}

func (c *conn) SetReadBuffer(bytes int) error { return c.setError(c.stream.SetReadBuffer(bytes)) }

// SetWriteBuffer has nothing to size: written bytes are at the peer already.
func (c *conn) SetWriteBuffer(int) error { return c.setError(c.applyKeepAlive()) }

func (c *conn) SetNoDelay(noDelay bool) error {
	return c.opError("set", "setsockopt", c.stream.SetNoDelay(noDelay))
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
	if c.record.Transport.Remote() {
		_ = c.SetKeepAliveConfig(config) // fails only once closed
	}
}
