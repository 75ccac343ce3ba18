package sdpnet

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
	"github.com/sdpnet/sdpnet/internal/status"
)

// Dial connects to the address on the named network, as net.Dial does. The stream
// takes the fastest path that the two ends share.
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

	// LocalAddr must have port 0 on the network "shm".
	LocalAddr net.Addr

	FallbackDelay   time.Duration
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	Resolver        *net.Resolver

	// Control and ControlContext run on the TCP socket before anything else. If they
	// bind it to a device or mark it, the connection stays on TCP. On the direct
	// networks that socket is never connected, so only their error has an effect.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	Options Options
}

// DialerFrom returns a Dialer with the settings of d, but for its deprecated fields
// and Multipath TCP.
func DialerFrom(d *net.Dialer) *Dialer {
	return &Dialer{
		Timeout: d.Timeout, Deadline: d.Deadline, LocalAddr: d.LocalAddr, FallbackDelay: d.FallbackDelay,
		KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig, Resolver: d.Resolver,
		Control: d.Control, ControlContext: d.ControlContext,
	}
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
	cfg, err := d.Options.resolve(offered)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	if deadline := d.deadline(); !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}

	ctx = bridge.Exempt(ctx)
	call := dial{Dialer: d, cfg: cfg, network: network, plainNetwork: plain}
	var c net.Conn
	switch {
	case upgradeUnix:
		c, err = call.unix(ctx, address)
	case cfg.Fallback:
		c, err = call.anchored(ctx, address)
	default:
		c, err = call.direct(ctx, address)
	}
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // the outermost only
		op.Net = network
	}
	if cfg.Log.Enabled(ctx, slog.LevelDebug) {
		logDial(cfg.Log, network, address, c, err)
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
	cfg                   *config.Config
	network, plainNetwork string
}

// anchored lets package net make the connection, and looks for a listener of ours
// at each address just before that is tried.
func (d *dial) anchored(ctx context.Context, address string) (net.Conn, error) {
	var (
		mu    sync.Mutex          // two families may race, and the loser may outlast the call
		tries = map[uintptr]try{} // the latest with each descriptor
	)
	user, cfg, plain := *d.Dialer, d.cfg, d.plain()
	plain.ControlContext = func(ctx context.Context, network, address string, socket syscall.RawConn) error {
		if err := user.control(ctx, network, address, socket); err != nil {
			return err
		}
		remote, err := cm.Candidate(network, address)
		var plan *cm.Plan
		if err == nil {
			plan = cm.Prepare(ctx, socket, user.hasControl(), remote, cfg)
		}
		mu.Lock()
		defer mu.Unlock()
		fd := descriptorOf(socket)
		if earlier := tries[fd].plan; earlier != nil {
			earlier.Failed()
		}
		tries[fd] = try{plan, remote}
		return nil
	}
	c, err := plain.DialContext(ctx, d.plainNetwork, address)

	mu.Lock()
	defer mu.Unlock()
	if err != nil {
		for _, t := range tries {
			if t.plan == nil {
				continue
			}
			t.plan.Failed()
			if errors.Is(err, syscall.ECONNRESET) && t.plan.OnlyDirect(ctx, nil) {
				return d.directAfterReset(ctx, t.remote)
			}
		}
		return nil, err
	}
	tcp := c.(*net.TCPConn)
	socket, _ := tcp.SyscallConn() // fails only for a nil connection
	won := tries[descriptorOf(socket)]
	plan := won.plan
	if plan == nil {
		return fellBack(c, nil, config.Misses{})
	}
	if plan.OnlyDirect(ctx, tcp) {
		tcp.Close()
		return d.directAfterReset(ctx, won.remote)
	}
	s, misses := plan.Dialed(tcp)
	if s == nil {
		return fellBack(c, nil, misses)
	}
	return newAnchoredConn(tcp, s, d.network, misses[SHM]), nil
}

// A try is one socket of a dial.
type try struct {
	plan   *cm.Plan
	remote netip.AddrPort
}

func descriptorOf(socket syscall.RawConn) (number uintptr) {
	_ = socket.Control(func(fd uintptr) { number = fd })
	return number
}

func fellBack(c net.Conn, err error, m config.Misses) (net.Conn, error) {
	if err == nil {
		status.Fallbacks.Add(1)
		remember(c, &m)
	}
	return c, err
}

func (d *Dialer) hasControl() bool { return d.Control != nil || d.ControlContext != nil }

func (d *Dialer) control(ctx context.Context, network, address string, socket syscall.RawConn) error {
	switch {
	case d.ControlContext != nil:
		return d.ControlContext(ctx, network, address, socket)
	case d.Control != nil:
		return d.Control(network, address, socket)
	}
	return nil
}
