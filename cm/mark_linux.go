package cm

import (
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// A mark is a dialer's sign for the acceptor: the hop limit of its handshake. Only the
// holder of a socket can mark it, but a plain client can have such a limit by chance. So a
// mark alone never causes a greeting. Each protocol version has marks of its own.
type mark int

const (
	markLocal     mark = 132 // which passes no router
	markRDMA      mark = 175
	markDirectory mark = 223

	maxRouters = 15 // on the way, each of which takes one off
)

var (
	errOwnHopLimit     = &config.Unavailable{Cause: "the socket has a hop limit of its own, which would have to change to mark it"}
	errDefaultHopLimit = &config.Unavailable{
		Cause:  "this host's default hop limit could pass for a mark of ours",
		Remedy: "set net.ipv4.ip_default_ttl and the interfaces' hop_limit to 64, 128 or 255",
	}
)

// isIn reports whether a handshake that arrived with that limit may have borne m.
func (m mark) isIn(arrival int) bool {
	return arrival == int(m) || m != markLocal && arrival < int(m) && arrival >= int(m)-maxRouters
}

// mark marks the socket, which is about to connect.
func (p *Plan) mark(m mark) error {
	to := p.remote.Addr()
	if p.controlled {
		// 255 counts even where it is the default: a server may insist on it, to admit only its neighbors.
		if hops, err := host.HopLimit(p.socket, to); err == nil && hops != 64 && (hops == 255 || hops != host.DefaultHopLimit(to)) {
			return errOwnHopLimit
		}
	}
	if err := host.SetHopLimit(p.socket, to, int(m)); err != nil {
		return &config.Unavailable{Cause: "the socket cannot be marked, as with MPTCP", Err: err}
	}
	return nil
}

// mayClaim returns why we must not tell a server that marks from this host are ours, or nil.
func (p *Plan) mayClaim() error {
	if host.Steered(p.socket) {
		return config.ErrSteered
	}
	hops, _ := host.HopLimit(p.socket, p.remote.Addr())
	for _, m := range [...]mark{markRDMA, markDirectory} {
		if hops >= int(m)-maxRouters && hops <= int(m)+maxRouters {
			return errDefaultHopLimit
		}
	}
	return nil
}
