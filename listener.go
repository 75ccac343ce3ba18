package sdpnet

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"
)

// Listen announces on a local address, as net.Listen does. On "tcp" it serves
// shared memory, RDMA and plain TCP, all on the one port.
func Listen(network, address string) (net.Listener, error) {
	var lc ListenConfig
	return lc.Listen(context.Background(), network, address)
}

// Upgrade adds the fast paths to a TCP listener that the program already has.
// The result owns l, which must not be used again.
func Upgrade(l *net.TCPListener) (net.Listener, error) {
	var lc ListenConfig
	return lc.Upgrade(l)
}

// Listener is what every listener on our networks offers. *net.TCPListener
// satisfies it, and the methods mean what they do there.
type Listener interface {
	net.Listener
	SetDeadline(t time.Time) error

	// File returns a copy of the kernel's listening socket. A process that
	// inherits it can Upgrade it, and takes over the fast paths once this
	// listener has closed. Unlike package net's, the copy stays in non-blocking
	// mode when its Fd method is called, as by os/exec.
	File() (*os.File, error)
}

var (
	_ Listener = (*net.TCPListener)(nil)
	_ Listener = (*listener)(nil)
)

// A ListenConfig holds options for listening. The zero value is ready, and the
// fields that net.ListenConfig has too mean what they do there.
type ListenConfig struct {
	// Control runs on the TCP socket before any fast path is set up. If it binds
	// the socket to a device or marks it, the listener serves only TCP.
	Control func(network, address string, c syscall.RawConn) error

	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	// Backlog is the most fast connections that may wait for Accept. Further
	// dialers are refused, and under "tcp" go on to TCP. The default is 4096.
	Backlog int

	Options Options
}

func (lc *ListenConfig) plain() *net.ListenConfig {
	return &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
}

// Listen announces on a local address. The context covers only the resolution
// of the address.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	offered, plain := parseNetwork(network)
	if network == "unix" && lc.Options.UpgradeUnix {
		return lc.listenUnix(ctx, address)
	} else if offered == 0 {
		return lc.plain().Listen(ctx, network, address)
	}
	s, err := lc.Options.resolve(offered)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	tcp, err := lc.plain().Listen(ctx, plain, address)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			op.Net = network
		}
		return nil, err
	}
	l, err := lc.upgrade(tcp.(*net.TCPListener), network, s)
	if err != nil {
		tcp.Close()
	}
	return l, err
}

// Upgrade adds the fast paths to a TCP listener that the program already has:
// one that it inherited, or made with its own socket options. The result owns l,
// which must not be used again. On an error, l is still the caller's.
// lc.Control is not used.
func (lc *ListenConfig) Upgrade(l *net.TCPListener) (net.Listener, error) {
	s, err := lc.Options.resolve(allTransports)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: err}
	}
	if err := l.SetDeadline(time.Time{}); err != nil {
		return nil, err
	}
	return lc.upgrade(l, "tcp", s)
}

func (lc *ListenConfig) upgrade(tcp *net.TCPListener, network string, s *settings) (net.Listener, error) {
	if s.Fallback && (s.allowed&fastTransports == 0 || runtime.GOOS != "linux") {
		s.Log.Debug("sdpnet: listening on TCP only", "address", tcp.Addr())
		return tcp, nil
	}
	m := newMerger(lc, s, network, tcp.Addr())
	m.plain = tcp
	if err := m.startFastPaths(tcp); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: tcp.Addr(), Err: err}
	}
	return m.start(), nil
}

// listener is the user's handle on a merger. Nothing else refers to it, so that
// the garbage collector can close it.
type listener struct {
	m       *merger
	cleanup runtime.Cleanup
}

func newListener(m *merger) *listener {
	l := &listener{m: m}
	l.cleanup = runtime.AddCleanup(l, func(m *merger) { go func() { _ = m.close() }() }, m)
	return l
}

func (l *listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := err.(*net.OpError); ok { //nolint:errorlint // the socket's own, which has our address
		err = inner.Err
	}
	return &net.OpError{Op: op, Net: l.m.network, Addr: l.m.addr, Err: err}
}

func (l *listener) Accept() (net.Conn, error) {
	c, err := l.m.accept()
	return c, l.opError("accept", err)
}

func (l *listener) Close() error {
	l.cleanup.Stop()
	return l.opError("close", l.m.close())
}

func (l *listener) Addr() net.Addr { return l.m.addr }

func (l *listener) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(l)
	return l.m.setDeadline(t)
}

func (l *listener) File() (*os.File, error) {
	defer runtime.KeepAlive(l)
	f, err := l.m.plain.File()
	if err != nil {
		return nil, err
	}
	f, err = keepNonBlocking(f)
	return f, l.opError("file", err)
}
