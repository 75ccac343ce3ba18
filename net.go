package sdpnet

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/setup"
)

// Dial connects to the address on the named network, as net.Dial does, by the
// fastest path that the two ends share.
func Dial(network, address string) (net.Conn, error) {
	var d Dialer
	return d.Dial(network, address)
}

// DialTimeout is Dial with a timeout, which includes name resolution.
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	d := Dialer{Timeout: timeout}
	return d.Dial(network, address)
}

// A Dialer holds options for connecting. The zero value is ready, and the fields
// that net.Dialer has too mean what they do there.
type Dialer struct {
	Timeout  time.Duration
	Deadline time.Time

	// LocalAddr with a port other than 0 rules out shared memory.
	LocalAddr net.Addr

	FallbackDelay   time.Duration
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	Resolver        *net.Resolver

	// Control and ControlContext run on a TCP socket before any fast path is
	// tried, and their error fails the attempt. If they bind the socket to a
	// device or mark it, the connection uses TCP.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	Options Options
}

// Dial is DialContext without a context.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext connects to the address on the named network. Once it has
// returned, the context no longer affects the connection.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	offered, plain := parseNetwork(network)
	upgradeUnix := network == "unix" && d.Options.UpgradeUnix
	if upgradeUnix {
		offered = 1<<SHM | 1<<TCP
	} else if offered == 0 {
		return d.plain().DialContext(ctx, network, address)
	}
	s, err := d.Options.resolve(offered)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	if deadline := d.deadline(); !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}

	call := dial{Dialer: d, settings: s, network: network, plainNetwork: plain}
	var c net.Conn
	if upgradeUnix {
		c, err = call.unix(ctx, address)
	} else if remote, ok := call.literal(address); ok && ctx.Err() == nil {
		c, err = call.direct(ctx, remote, address)
	} else {
		c, err = call.resolving(ctx, address)
	}
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // the outermost only
		op.Net = network
	}
	if s.Log.Enabled(ctx, slog.LevelDebug) {
		logDial(s.Log, network, address, c, err)
	}
	return c, err
}

func (d *Dialer) deadline() time.Time {
	if d.Timeout == 0 {
		return d.Deadline
	}
	if t := time.Now().Add(d.Timeout); d.Deadline.IsZero() || t.Before(d.Deadline) {
		return t
	}
	return d.Deadline
}

func (d *Dialer) plain() *net.Dialer {
	return &net.Dialer{
		Timeout: d.Timeout, Deadline: d.Deadline, LocalAddr: d.LocalAddr, FallbackDelay: d.FallbackDelay,
		KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig, Resolver: d.Resolver,
		Control: d.Control, ControlContext: d.ControlContext,
	}
}

func logDial(log *slog.Logger, network, address string, c net.Conn, err error) {
	if err != nil {
		log.Debug("sdpnet: dial failed", "network", network, "address", address, "error", err)
		return
	}
	info := InfoOf(c)
	args := []any{"network", network, "address", address, "transport", info.Transport}
	for _, e := range info.PassedOver {
		args = append(args, "not_"+e.Transport.String(), e.Error())
	}
	log.Debug("sdpnet: dialed", args...)
}

// dial is one call of DialContext.
type dial struct {
	*Dialer
	*settings
	network, plainNetwork string
}

// literal returns the address if package net has nothing to decide about it.
func (d *dial) literal(address string) (netip.AddrPort, bool) {
	if d.Control != nil || d.ControlContext != nil || d.LocalAddr != nil {
		return netip.AddrPort{}, false
	}
	a, err := netip.ParseAddrPort(address)
	ip := a.Addr()
	wrongFamily := d.network == "tcp4" && !ip.Is4() || d.network == "tcp6" && ip.Is4()
	return a, err == nil && !wrongFamily && !ip.IsUnspecified() && !ip.Is4In6()
}

// direct dials a literal address, and makes no socket unless it falls back.
func (d *dial) direct(ctx context.Context, remote netip.AddrPort, address string) (net.Conn, error) {
	var m misses
	if c := d.fast(ctx, remote, &m); c != nil {
		return c, nil
	}
	if !d.Fallback {
		return nil, &net.OpError{Op: "dial", Addr: net.TCPAddrFromAddrPort(remote), Err: d.failure(ctx, m)}
	}
	c, err := d.plain().DialContext(ctx, d.plainNetwork, address)
	return fellBack(c, err, m)
}

func fellBack(c net.Conn, err error, m misses) (net.Conn, error) {
	if err == nil {
		fallbacks.Add(1)
		remember(c, &m)
	}
	return c, err
}

var errNobodyListens = &setup.Unavailable{Cause: "nobody listens on the port", Remedy: "start the server", Err: syscall.ECONNREFUSED}

// fast tries the fast paths, and notes in m why each failed.
func (d *dial) fast(ctx context.Context, remote netip.AddrPort, m *misses) *conn {
	c := d.eachPath(ctx, remote, m)
	if c != nil || d.Fallback || !errors.Is(m[SHM], setup.ErrNoListener) {
		return c
	}
	// The lookup may be at fault. Only TCP can say that nobody listens.
	probe, err := new(net.Dialer).DialContext(ctx, "tcp", remote.String())
	if errors.Is(err, syscall.ECONNREFUSED) {
		m[SHM] = errNobodyListens
		return nil
	}
	if err == nil {
		probe.Close()
	}
	return d.eachPath(ctx, remote, m) // the server may have started since the lookup
}

func (d *dial) eachPath(ctx context.Context, remote netip.AddrPort, m *misses) *conn {
	var local netip.AddrPort
	if a, ok := d.LocalAddr.(*net.TCPAddr); ok && a != nil {
		local = netip.AddrPortFrom(a.AddrPort().Addr().Unmap(), uint16(a.Port))
	}
	for _, t := range fastOrder {
		if m[t] = d.excluded(t); m[t] != nil {
			continue
		}
		connect := cm.DialSHM
		if t == RDMA {
			connect = cm.DialRDMA
		}
		var made cm.Conn
		if made, m[t] = connect(ctx, local, remote, &d.Config); m[t] == nil {
			c := newConn(made, d.network)
			c.shmMiss = m[SHM]
			c.startKeepAlive(d.KeepAlive, d.KeepAliveConfig)
			return c
		}
	}
	return nil
}

// failure is the error of a dial that may not use TCP.
func (d *dial) failure(ctx context.Context, m misses) error {
	if ctx.Err() != nil {
		return contextError{ctx.Err()}
	}
	return m.list(d.offered)
}
