package cm

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

var errFixedPort = &config.Unavailable{
	Cause:  "a shared-memory connection cannot have a fixed local port",
	Remedy: "set LocalAddr's port to 0",
}

// DialSHM connects to the listener of remote, which must be on this host. local
// may be the zero value, and its port must be 0.
func DialSHM(ctx context.Context, local, remote netip.AddrPort, cfg *config.Config) (Conn, error) {
	switch {
	case local.Port() != 0:
		return Conn{}, errFixedPort
	case remote.Addr().Zone() != "" || remote.Addr().Is6() && remote.Addr().IsLinkLocalUnicast():
		return Conn{}, shm.ErrZone
	}
	// A trunk that we had may turn out to belong to a listener that has gone.
	for tries := 1; ; tries++ {
		deadline, _ := ctx.Deadline()
		patience := cfg.Patience(deadline)
		alone := poller.InBubble()
		t, err := findTrunk(ctx, local.Addr(), remote, patience, alone)
		if err == nil {
			var c Conn
			var port uint16
			c.Stream, port, err = t.open(ctx, remote, patience, cfg)
			if alone {
				t.Retire()
			}
			if err == nil {
				c.Local, c.Remote = netip.AddrPortFrom(t.source, port), remote
				return c, nil
			}
		}
		if !errors.Is(err, shm.ErrRetired) || tries == 3 {
			return Conn{}, shm.Explain(err)
		}
	}
}

// open makes a connection, with a visit if the listener asks for that.
func (t *trunk) open(ctx context.Context, remote netip.AddrPort, patience time.Duration, cfg *config.Config) (*sdp.Conn, uint16, error) {
	if !t.needsVisits.Load() {
		stream, port, err := t.openDirect(ctx, 0, patience, cfg)
		if !errors.Is(err, config.RefusedUnvisited) {
			return stream, port, err
		}
		t.needsVisits.Store(true)
	}
	c, err := visit(ctx, t.source, remote)
	if err != nil {
		return nil, 0, err
	}
	defer c.Close()
	return t.openDirect(ctx, host.AddrPort(c.LocalAddr()).Port(), patience, cfg)
}

// openDirect makes a connection inside a trunk. visitPort is zero if there was no visit.
func (t *trunk) openDirect(ctx context.Context, visitPort uint16, patience time.Duration, cfg *config.Config) (*sdp.Conn, uint16, error) {
	m, port, err := t.request(ctx, patience, cfg, func(h *sdp.Hello) { h.Port = visitPort })
	if err != nil {
		return nil, 0, err
	}
	return sdp.Open(m.link, m.ours, m.theirs, cfg), port, nil
}

// destination is what a direct dial asks for.
type destination struct {
	netns  namespace
	source netip.Addr // zero for the kernel's choice
	remote netip.AddrPort
}

// trustFor is how long we go without asking the kernel again whether an address
// is still local. Whether the listener is still there, the trunk itself says.
const trustFor = time.Second

// recentTrunks lead to listeners that have their port to themselves.
var recentTrunks cache[destination, *trunk]

// findTrunk returns a trunk to the listener that a TCP connection would reach. A dial in a
// synctest bubble gets one alone, and must retire it: its goroutines, timers and channels
// must not meet those outside.
func findTrunk(ctx context.Context, source netip.Addr, remote netip.AddrPort, patience time.Duration, alone bool) (*trunk, error) {
	if source.IsUnspecified() {
		source = netip.Addr{}
	}
	netns, known := threadNamespace()
	dest := destination{netns, source, remote}
	if t := recentTrunks.get(dest); !alone && t != nil && !t.Retired() {
		return t, nil
	}
	source, owner, err := lookUp(source, remote)
	if err != nil {
		return nil, err
	}
	waiting := ctx
	if patience > 0 {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	connect := func(t *trunk) error {
		c, err := callOwner(host.Here, owner)
		if err == nil {
			t.source = source
			t.Dialer, t.sharedPort, err = shm.Connect(waiting, c, shm.Route{Source: source, Destination: remote.Addr()}, 0)
		}
		return err
	}
	t := new(trunk)
	if alone {
		err = connect(t)
	} else {
		t, err = trunkTo(waiting, trunkKey{destination: dest, inode: owner.Inode}, connect)
	}
	switch {
	case err != nil && waiting.Err() != nil && ctx.Err() == nil:
		return nil, unix.ETIMEDOUT
	case err == nil && known && !alone && !t.sharedPort:
		recentTrunks.put(dest, t, trustFor)
	}
	return t, err
}

// lookUp asks the kernel which source address and which listener a TCP
// connection to remote would have.
func lookUp(source netip.Addr, remote netip.AddrPort) (netip.Addr, host.Socket, error) {
	r, err := host.Here.RouteTo(remote.Addr())
	if _, unroutable := err.(unix.Errno); unroutable { //nolint:errorlint // only the kernel's answer is bare
		return source, host.Socket{}, &config.Unavailable{Cause: "there is no route to the address", Err: err}
	}
	switch {
	case err != nil:
		return source, host.Socket{}, explainLookup(err)
	case !r.Local && !remote.Addr().IsLoopback(): // gVisor calls no route local
		return source, host.Socket{}, shm.ErrNotLocal
	case !source.IsValid() && r.Source.IsValid():
		source = r.Source
	case !source.IsValid():
		source = remote.Addr()
	case source.Is4() != remote.Addr().Is4() || !isLocal(host.Here, source):
		return source, host.Socket{}, &config.Unavailable{Cause: "LocalAddr cannot reach the address", Err: unix.EADDRNOTAVAIL}
	}
	owner, err := host.Here.FindListener(source, remote)
	if errors.Is(err, unix.ENOENT) {
		return source, owner, errNoListener
	}
	return source, owner, explainLookup(err)
}
