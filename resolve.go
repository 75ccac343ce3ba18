package sdpnet

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
)

// errTookFastPath stops package net from connecting a socket that is not needed.
var errTookFastPath = errors.New("sdpnet: connected without TCP")

// resolving lets package net resolve the address and go through its candidates,
// and tries the fast paths for each just before it would connect. So names,
// guards, the order of addresses and errors are exactly those of net.Dial.
func (d *dial) resolving(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		mu       sync.Mutex // two families may race, and the loser may outlast the call
		winner   *conn
		finished bool
		missed   = map[netip.AddrPort]misses{}
	)
	call := *d // which keeps d off the heap in a direct dial
	user := *d.Dialer
	call.Dialer = &user

	plain := d.plain()
	plain.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		if err := user.control(ctx, network, address, raw); err != nil {
			return err
		}
		remote, err := candidate(network, address)
		if err != nil {
			return err
		}
		m := misses{SHM: errSteered, RDMA: errSteered}
		var c *conn
		if user.Control == nil && user.ControlContext == nil || !steered(raw) {
			m = misses{}
			c = call.fast(ctx, remote, &m)
		}
		if c == nil && !call.Fallback {
			return call.failure(ctx, m)
		}
		mu.Lock()
		defer mu.Unlock()
		switch {
		case c == nil:
			missed[remote] = m
			return nil
		case winner == nil && !finished:
			winner = c
			cancel()
		default:
			go c.Close()
		}
		return errTookFastPath
	}
	c, err := plain.DialContext(ctx, d.plainNetwork, address)

	mu.Lock()
	defer mu.Unlock()
	finished = true
	switch {
	case winner != nil:
		if err == nil {
			c.Close()
		}
		return winner, nil
	case err != nil:
		return nil, err
	}
	remote := c.RemoteAddr().(*net.TCPAddr).AddrPort()
	return fellBack(c, nil, missed[netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())])
}

func (d *Dialer) control(ctx context.Context, network, address string, raw syscall.RawConn) error {
	switch {
	case d.ControlContext != nil:
		return d.ControlContext(ctx, network, address, raw)
	case d.Control != nil:
		return d.Control(network, address, raw)
	}
	return nil
}

// candidate turns the arguments of a Control function into the address that the
// kernel would connect to.
func candidate(network, address string) (netip.AddrPort, error) {
	if strings.HasPrefix(address, ":") {
		address = "0.0.0.0" + address
	}
	a, err := netip.ParseAddrPort(address)
	ip := a.Addr().Unmap()
	if ip.IsUnspecified() {
		if ip = netip.AddrFrom4([4]byte{127, 0, 0, 1}); network == "tcp6" {
			ip = netip.IPv6Loopback()
		}
	}
	return netip.AddrPortFrom(ip, a.Port()), err
}
