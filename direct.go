package sdpnet

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// direct makes a connection that is on a fast path from its first byte.
func (d *dial) direct(ctx context.Context, address string) (net.Conn, error) {
	if remote, ok := d.literal(address); ok && ctx.Err() == nil {
		return d.directTo(ctx, remote)
	}
	return d.resolving(ctx, address)
}

// literal returns the address if package net has nothing to decide about it.
func (d *dial) literal(address string) (netip.AddrPort, bool) {
	if d.hasControl() || d.LocalAddr != nil {
		return netip.AddrPort{}, false
	}
	a, err := netip.ParseAddrPort(address)
	ip := a.Addr()
	wrongFamily := d.network == "tcp4" && !ip.Is4() || d.network == "tcp6" && ip.Is4()
	return a, err == nil && !wrongFamily && !ip.IsUnspecified() && !ip.Is4In6()
}

func (d *dial) directTo(ctx context.Context, remote netip.AddrPort) (net.Conn, error) {
	c, err := d.fast(ctx, remote)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Addr: net.TCPAddrFromAddrPort(remote), Err: err}
	}
	return c, nil
}

// directAfterReset is for a "tcp" dial that has reached a listener without TCP.
func (d *dial) directAfterReset(ctx context.Context, remote netip.AddrPort) (net.Conn, error) {
	cfg := *d.cfg
	cfg.Fallback, cfg.Offered = false, cfg.Offered&config.FastTransports
	call := dial{Dialer: d.Dialer, cfg: &cfg, network: d.network}
	return call.directTo(ctx, remote)
}

// errTookFastPath stops package net from connecting a socket that is not needed.
var errTookFastPath = errors.New("sdpnet: connected without TCP")

// resolving lets package net resolve the address and go through its candidates,
// and tries the fast paths for each where it would connect. So names, guards, the
// order of addresses and errors are exactly those of net.Dial.
func (d *dial) resolving(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		mu       sync.Mutex // two families may race, and the loser may outlast the call
		winner   *conn
		finished bool
	)
	call := *d // which keeps d off the heap in a dial to a literal address
	user := *d.Dialer
	call.Dialer = &user

	plain := d.plain()
	plain.ControlContext = func(ctx context.Context, network, address string, socket syscall.RawConn) error {
		if err := user.control(ctx, network, address, socket); err != nil {
			return err
		}
		remote, err := cm.Candidate(network, address)
		if err != nil {
			return err
		}
		if user.hasControl() && host.Steered(socket) {
			return call.failure(ctx, config.Missed(config.ErrSteered))
		}
		c, err := call.fast(ctx, remote)
		if err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		if winner == nil && !finished {
			winner = c
			cancel()
		} else {
			go c.Close()
		}
		return errTookFastPath
	}
	_, err := plain.DialContext(ctx, d.plainNetwork, address)

	mu.Lock()
	defer mu.Unlock()
	if finished = true; winner == nil {
		return nil, err
	}
	return winner, nil
}

var errNobodyListens = &config.Unavailable{Cause: "nobody listens on the port", Remedy: "check that the server runs, and on which address: ss -ltn", Err: syscall.ECONNREFUSED}

// fast tries the fast paths. Its error says why each failed.
func (d *dial) fast(ctx context.Context, remote netip.AddrPort) (*conn, error) {
	var m config.Misses
	c := d.eachPath(ctx, remote, &m)
	if c == nil && errors.Is(m[SHM], config.ErrNoListener) {
		// The lookup may be at fault. Only TCP can say that nobody listens.
		probe, err := new(net.Dialer).DialContext(ctx, "tcp", remote.String())
		if err == nil {
			probe.Close()
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			m[SHM] = errNobodyListens
		} else {
			c = d.eachPath(ctx, remote, &m) // the server may have started since the lookup
		}
	}
	if c == nil {
		return nil, d.failure(ctx, m)
	}
	return c, nil
}

func (d *dial) eachPath(ctx context.Context, remote netip.AddrPort, m *config.Misses) *conn {
	var local netip.AddrPort
	if a, ok := d.LocalAddr.(*net.TCPAddr); ok && a != nil {
		local = host.AddrPort(a)
	}
	for _, t := range config.FastOrder {
		if m[t] = d.cfg.Excluded(t); m[t] != nil {
			continue
		}
		connect := cm.DialSHM
		if t == config.RDMA {
			connect = cm.DialRDMA
		}
		var made cm.Conn
		if made, m[t] = connect(ctx, local, remote, d.cfg); m[t] == nil {
			c := newConn(made, d.network)
			c.shmMiss = m[SHM]
			c.startKeepAlive(d.KeepAlive, d.KeepAliveConfig)
			return c
		}
	}
	return nil
}

func (d *dial) failure(ctx context.Context, m config.Misses) error {
	if ctx.Err() != nil {
		return contextError{ctx.Err()}
	}
	return listMisses(&m, d.cfg.Offered)
}
