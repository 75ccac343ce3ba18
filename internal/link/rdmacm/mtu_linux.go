package rdmacm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
)

// The dialer's interface alone sets the MTU of a path, and no driver checks it at the
// other end or on the way. Small messages then pass, and large ones are lost. So a
// listener rejects a path that is too wide and names its own MTU, and the dialer
// tries again with that.

const (
	// SafeMTU fits in an Ethernet frame of 1,500 bytes.
	SafeMTU = 1024

	mtuMemory    = 10 * time.Minute
	maxMTULimits = 4096
)

// ErrNarrower is the failure of a dial whose path was too wide for the listener.
// The next dial to that host will fit.
var ErrNarrower error = &config.Unavailable{
	Cause:  "the listener takes smaller RDMA packets than this host sends",
	Remedy: "give both interfaces one MTU",
	Err:    syscall.EMSGSIZE,
}

// mtuLimits are the MTUs that have been learnt, by the peer's address.
var mtuLimits mtuTable

type mtuTable struct {
	mu     sync.Mutex
	limits map[netip.Addr]mtuLimit
}

type mtuLimit struct {
	mtu   int
	until time.Time
}

// of returns zero if no limit is known.
func (t *mtuTable) of(peer netip.Addr) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.limits[peer.WithZone("")]; time.Now().Before(l.until) {
		return l.mtu
	}
	return 0
}

func (t *mtuTable) set(peer netip.Addr, mtu int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.limits == nil || len(t.limits) >= maxMTULimits {
		t.limits = map[netip.Addr]mtuLimit{}
	}
	t.limits[peer.WithZone("")] = mtuLimit{mtu, time.Now().Add(mtuMemory)}
}

// SuspectMTU says that a packet of more than SafeMTU bytes got no answer, and none
// as large ever did.
// For a while, connections with that host keep to SafeMTU, whichever end dials.
func (e *Endpoint) SuspectMTU() {
	if e.mtu > SafeMTU {
		mtuLimits.set(e.route.Remote.Addr(), SafeMTU)
	}
}

// CheckMTU returns ErrNarrower for a request whose packets would not reach us.
// Rejecting it then tells the dialer what would.
func (e *Endpoint) CheckMTU() error {
	if e.mtu = e.id.PathMTU(); !e.requested || e.mtu == 0 {
		return nil
	}
	port, err := e.device.Load().Context.QueryPort(e.route.Port)
	if err != nil {
		return Explain("ibv_query_port", err)
	}
	fits := min(port.MTU, cmp.Or(mtuLimits.of(e.route.Remote.Addr()), port.MTU))
	if e.mtu <= fits {
		return nil
	}
	e.refusal = binary.BigEndian.AppendUint16(encodeRefusal(config.RefusedMTU), uint16(fits))
	return ErrNarrower
}

// learnMTU reports whether a reject's private data names a smaller MTU.
func (e *Endpoint) learnMTU(data []byte) bool {
	rest, ok := bytes.CutPrefix(data, encodeRefusal(config.RefusedMTU))
	if !ok || len(rest) < 2 {
		return false
	}
	mtu := int(binary.BigEndian.Uint16(rest))
	if mtu < 256 || mtu >= e.mtu || mtu&(mtu-1) != 0 {
		return false
	}
	mtuLimits.set(e.route.Remote.Addr(), mtu)
	return true
}

// takeNarrowedPath starts what ends in RouteResolved. A path cannot be changed once
// it is resolved, so a second endpoint finds it.
func (e *Endpoint) takeNarrowedPath(ctx context.Context, remote netip.AddrPort, limit int) error {
	scout, err := Bind(netip.AddrPortFrom(e.id.Route().Local.Addr(), 0), e.cfg)
	if err != nil {
		return err
	}
	defer scout.Close()
	if err := scout.resolve(ctx, remote, 0); err != nil {
		return err
	}
	if scout.id.PathMTU() <= limit {
		err = e.id.ResolveRoute(resolveTimeout)
	} else {
		err = e.id.CopyPath(scout.id, limit)
	}
	if err != nil {
		return unresolved(err)
	}
	return nil
}
