package anchor

import (
	"context"
	"net/netip"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// Plan is what a dial has learnt of the listener before it connects.
type Plan struct {
	cfg    *config.Config
	remote netip.AddrPort
	misses config.Misses

	controlled bool // the program's Control has run on the socket

	// start makes the stream, or says why not. It is nil if the listener is not ours.
	start     func(a stream.Anchor) (*stream.Stream, error)
	transport config.Transport

	// unanchored is set if the listener is ours, but takes only direct dials on its
	// fast paths.
	unanchored *unanchored
}

// Candidate turns the arguments of a Control function into the address that the
// kernel would connect to.
func Candidate(network, address string) (netip.AddrPort, error) {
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

// Prepare looks for a listener of ours at remote, and marks the socket if there is
// one. The socket must not be connected yet. controlled says that the program's
// Control has run on it.
func Prepare(ctx context.Context, socket syscall.RawConn, controlled bool, remote netip.AddrPort, cfg *config.Config) *Plan {
	p := &Plan{cfg: cfg, remote: host.Unmapped(remote), controlled: controlled}
	why := p.excluded()
	for _, t := range config.FastOrder {
		if p.misses[t] = cfg.Excluded(t); p.misses[t] != nil {
			continue
		}
		if p.misses[t] = why; why == nil {
			p.misses[t] = p.prepare(ctx, t, socket)
		}
		if p.start != nil {
			p.transport = t
			return p
		}
	}
	// This comes last, since it cannot tell beforehand whether the listener is ours.
	if cfg.Rendezvous != "" && p.unanchored == nil {
		p.tryDirectory(socket)
	}
	return p
}

func (p *Plan) excluded() error {
	if err := p.cfg.ExcludedPort(p.remote.Port()); err != nil {
		return err
	}
	if err := p.cfg.ExcludedPeer(p.remote.Addr()); err != nil {
		return err
	}
	if poller.InBubble() {
		return config.ErrInBubble // whose clock and channels our background work cannot share
	}
	return nil
}

// Dialed returns the stream of the connected socket, which then owns a. If the
// connection is to stay plain, it returns nil. It also says why each faster
// transport is not used.
func (p *Plan) Dialed(a stream.Anchor) (*stream.Stream, config.Misses) {
	if p.start == nil {
		return nil, p.misses
	}
	s, err := p.start(a)
	if p.misses[p.transport] = err; err != nil && p.transport == config.SHM {
		p.misses[config.RDMA] = err
	}
	return s, p.misses
}
