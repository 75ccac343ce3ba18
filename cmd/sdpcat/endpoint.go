package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// options upgrades Unix sockets too, since sdpcat passes no descriptors.
var options = sdpnet.Options{UpgradeUnix: true}

// A stream is a connection on any of the networks that sdpcat takes.
type stream interface {
	net.Conn
	CloseWrite() error
}

func asStream(c net.Conn, err error) (stream, error) {
	if err != nil {
		return nil, err
	}
	s, ok := c.(stream)
	if !ok {
		c.Close()
		return nil, fmt.Errorf("a %T cannot half-close", c)
	}
	return s, nil
}

// A dialer makes connections on one network.
type dialer struct {
	network network
	timeout time.Duration
	local   *net.TCPAddr // nil for any
}

func (d dialer) dial(ctx context.Context, address string) (stream, error) {
	nd := sdpnet.Dialer{Timeout: d.timeout, Options: options}
	if d.local != nil {
		nd.LocalAddr = d.local
		if d.local.Port != 0 {
			nd.Control = reuseAddress
		}
	}
	return asStream(nd.DialContext(ctx, string(d.network), address))
}

func (n network) listen(address string) (net.Listener, error) {
	lc := sdpnet.ListenConfig{Options: options}
	return lc.Listen(context.Background(), string(n), address)
}

// accept waits out errors such as a lack of descriptors. It fails only when l
// has been closed.
func accept(l net.Listener) (stream, error) {
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		c, err := asStream(l.Accept())
		if err == nil || errors.Is(err, net.ErrClosed) {
			return c, err
		}
		logf("%v", err)
		time.Sleep(pause)
	}
}

// reset closes c so that its peer sees an error rather than a clean end. A
// plain Unix socket has no way to say that.
func reset(c net.Conn) {
	if l, ok := c.(interface{ SetLinger(int) error }); ok {
		_ = l.SetLinger(0) // fails only if c is closed already
	}
	c.Close()
}

func transportName(c net.Conn) string {
	if _, ok := c.(*net.UnixConn); ok {
		return "unix"
	}
	return sdpnet.TransportOf(c).String()
}

// announce says which transport c has chosen, and why not a faster one. A stream
// that starts on TCP may never get there, so atEnd tells what became of it.
func announce(what string, c net.Conn) (atEnd func()) {
	logf("%s %v over %s", what, c.RemoteAddr(), transportName(c))
	info := sdpnet.InfoOf(c)
	for _, p := range info.PassedOver {
		logf("passed over %v", p)
	}
	if !canMove(c) {
		return func() {}
	}
	logf("the stream starts on tcp, and moves to %v once it is in use", info.Transport)
	return func() {
		for _, line := range history(c, info.Transport) {
			logf("%s", line)
		}
	}
}

// canMove reports whether c's stream has a TCP socket under it, and a fast path beside.
func canMove(c net.Conn) bool {
	_, hasSocket := c.(syscall.Conn)
	t := sdpnet.TransportOf(c)
	return hasSocket && (t == sdpnet.SHM || t == sdpnet.RDMA)
}

// history tells how a stream that set out for the fast transport has moved, and
// which paths its bytes took.
func history(c net.Conn, fast sdpnet.Transport) (lines []string) {
	info := sdpnet.InfoOf(c)
	for _, m := range info.Moves {
		lines = append(lines, fmt.Sprintf("moved to %v: %s", m.To, m.Cause))
	}
	for _, p := range info.PassedOver {
		if p.Transport == fast && len(info.Moves) == 0 {
			lines = append(lines, fmt.Sprintf("could not move to %v", p))
		}
	}
	onFast := info.Paths.SHM
	if fast == sdpnet.RDMA {
		onFast = info.Paths.RDMA
	}
	size := func(p sdpnet.PathBytes) string { return bench.Bytes.Format(float64(p.Sent + p.Received)) }
	return append(lines, fmt.Sprintf("%s took tcp, and %s took %v", size(info.Paths.TCP), size(onFast), fast))
}
