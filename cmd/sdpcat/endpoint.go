package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/sdpnet/sdpnet"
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

// announce says which way c goes, and why not a faster one.
func announce(what string, c net.Conn) (atEnd func()) {
	logf("%s %v over %s", what, c.RemoteAddr(), transportName(c))
	for _, p := range sdpnet.InfoOf(c).PassedOver {
		logf("passed over %v", p)
	}
	return func() {}
}
