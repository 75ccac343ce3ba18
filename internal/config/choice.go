package config

import (
	"net/netip"
	"slices"
)

// PortRange is the ports from First to Last.
type PortRange struct{ First, Last uint16 }

// The reasons for not trying a fast path at all.
var (
	errNotOffered = &Unavailable{Cause: "the network excludes it", Remedy: `use "tcp" or "sdp"`}
	errNarrowed   = &Unavailable{Cause: "it is turned off", Remedy: "add it to SDPNET_TRANSPORTS and Options.Transports"}
	errPort       = &Unavailable{Cause: "the port is not among those chosen", Remedy: "add it to SDPNET_PORTS and Options.Ports"}
	errPeer       = &Unavailable{Cause: "the peer is not among those chosen", Remedy: "add it to SDPNET_PEERS and Options.Peers"}

	ErrSteered   = &Unavailable{Cause: "the socket is bound to a device or marked, which only TCP honours"}
	ErrInBubble  = &Unavailable{Cause: "the call was made inside a testing/synctest bubble"}
	ErrPlainPeer = &Unavailable{Cause: "the peer dialed without it", Remedy: "see InfoOf or SDPNET_DEBUG=1 on the dialing side"}
)

// Excluded returns why t may not be tried, or nil.
func (c *Config) Excluded(t Transport) error {
	switch {
	case !c.Offered.Has(t):
		return errNotOffered
	case !c.Allowed.Has(t):
		return errNarrowed
	}
	return nil
}

// ExcludedPort returns why connections to a listener's port stay on TCP, or nil.
func (c *Config) ExcludedPort(port uint16) error {
	for _, list := range c.Ports {
		if !slices.ContainsFunc(list, func(r PortRange) bool { return r.First <= port && port <= r.Last }) {
			return errPort
		}
	}
	return nil
}

// ExcludedPeer returns why connections with a peer stay on TCP, or nil.
func (c *Config) ExcludedPeer(peer netip.Addr) error {
	peer = peer.Unmap().WithZone("")
	for _, list := range c.Peers {
		if !slices.ContainsFunc(list, func(p netip.Prefix) bool { return p.Contains(peer) }) {
			return errPeer
		}
	}
	return nil
}
