package anchor

import (
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// A hopMark is a dialer's mark for the acceptor: the hop limit of its handshake.
// Hosts start theirs at 64, 128 or 255, so no plain client arrives with one of these.
type hopMark int

const (
	markLocal     hopMark = 132 // which passes no router
	markRDMA      hopMark = 175
	markDirectory hopMark = 223

	maxRouters = 15 // on the way, each of which takes one off
)

var errOwnHopLimit = &config.Unavailable{Cause: "the socket has a hop limit of its own, which would have to change to mark it"}

// mark marks a socket that is about to connect.
func (p *Plan) mark(socket syscall.RawConn, m hopMark) error {
	to := p.remote.Addr()
	if p.controlled && hasOwnHopLimit(socket, to) {
		return errOwnHopLimit
	}
	if err := host.SetHopLimit(socket, to, int(m)); err != nil {
		return &config.Unavailable{Cause: "the socket cannot be marked, as with MPTCP", Err: err}
	}
	return nil
}

// hasOwnHopLimit counts 255 even where that is the default: a server may insist on it,
// to admit only its neighbors.
func hasOwnHopLimit(socket syscall.RawConn, to netip.Addr) bool {
	hops, err := host.HopLimit(socket, to)
	return err == nil && hops != 64 && (hops == 255 || hops != host.DefaultHopLimit(to))
}

// isIn reports whether a handshake that arrived with that limit bore m.
func (m hopMark) isIn(arrival int) bool {
	return arrival == int(m) || m != markLocal && arrival < int(m) && arrival >= int(m)-maxRouters
}
