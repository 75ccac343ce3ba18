//go:build linux

package main

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// A pipeListener makes connections within one process that cost next to
// nothing, to show what a server could reach with no transport at all.
type pipeListener chan net.Conn

func newPipeListener() pipeListener { return make(pipeListener) }

func (l pipeListener) dial(context.Context) (net.Conn, error) {
	up, down := newPipeBuffer(), newPipeBuffer()
	l <- pipeConn{up, down}
	return pipeConn{down, up}, nil
}

func (l pipeListener) Accept() (net.Conn, error) { return <-l, nil }
func (l pipeListener) Close() error              { return nil }
func (l pipeListener) Addr() net.Addr            { return new(net.TCPAddr) }

// A pipeBuffer is one direction. It has no bound, so it suits only workloads
// that wait for replies.
type pipeBuffer struct {
	mu      sync.Mutex // guards the fields
	changed sync.Cond
	data    bytes.Buffer
	closed  bool
	expired bool
}

func newPipeBuffer() *pipeBuffer {
	b := new(pipeBuffer)
	b.changed.L = &b.mu
	return b
}

func (b *pipeBuffer) change(f func()) {
	b.mu.Lock()
	f()
	b.mu.Unlock()
	b.changed.Broadcast()
}

type pipeConn struct{ in, out *pipeBuffer }

func (c pipeConn) Read(p []byte) (int, error) {
	b := c.in
	b.mu.Lock()
	defer b.mu.Unlock()
	for ; ; b.changed.Wait() {
		switch {
		case b.expired:
			return 0, os.ErrDeadlineExceeded
		case b.data.Len() > 0:
			return b.data.Read(p)
		case b.closed:
			return 0, io.EOF
		}
	}
}

func (c pipeConn) Write(p []byte) (int, error) {
	c.out.change(func() { c.out.data.Write(p) })
	return len(p), nil
}

func (c pipeConn) Close() error {
	c.in.change(func() { c.in.closed = true })
	c.out.change(func() { c.out.closed = true })
	return nil
}

// SetReadDeadline heeds only a time in the past, which is how net/http
// interrupts a Read. No other deadline falls due during a measurement.
func (c pipeConn) SetReadDeadline(t time.Time) error {
	c.in.change(func() { c.in.expired = !t.IsZero() && time.Until(t) <= 0 })
	return nil
}

func (c pipeConn) SetDeadline(t time.Time) error    { return c.SetReadDeadline(t) }
func (c pipeConn) SetWriteDeadline(time.Time) error { return nil }
func (c pipeConn) LocalAddr() net.Addr              { return new(net.TCPAddr) }
func (c pipeConn) RemoteAddr() net.Addr             { return new(net.TCPAddr) }
