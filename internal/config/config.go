// Package config holds what the public API, the connection manager and the
// links share while they make a connection: settings, and reasons for failing.
package config

import (
	"log/slog"
	"net/netip"
	"time"
)

// ZeroCopy chooses how large writes travel over RDMA.
type ZeroCopy uint8

// The zero-copy modes.
const (
	ZeroCopyAuto ZeroCopy = iota
	ZeroCopyRead
	ZeroCopyWrite
	ZeroCopyOff
)

var zeroCopyNames = []string{"auto", "read", "write", "off"}

// String returns the mode's name in SDPNET_ZEROCOPY.
func (m ZeroCopy) String() string { return zeroCopyNames[m] }

// Forced reports whether the mode asks for zero copy wherever it is possible.
func (m ZeroCopy) Forced() bool { return m == ZeroCopyRead || m == ZeroCopyWrite }

// Config is the settings of one dial or listener, with the environment and the
// defaults already applied.
type Config struct {
	// Log receives decisions. It is never nil.
	Log *slog.Logger

	// Offered are the transports of the network, and Allowed those of them that the
	// options and the environment leave.
	Offered, Allowed TransportSet

	// A connection may leave TCP only if each list has its listener's port, or its peer.
	Ports [][]PortRange
	Peers [][]netip.Prefix

	// DirectFromAnyUser lets other users reach a "tcp" listener over shared memory
	// without passing the firewall.
	DirectFromAnyUser bool

	// Rendezvous is a directory in which to meet peers of other network namespaces.
	Rendezvous string

	Moves Moves

	// Fallback is set when plain TCP may be used instead.
	Fallback bool

	// HandshakeTimeout bounds the wait for a fast path's peer when Fallback is
	// set. Otherwise only the caller's context does.
	HandshakeTimeout time.Duration

	// AnyAddress tries RDMA toward public addresses too when Fallback is set.
	AnyAddress bool

	ZeroCopy ZeroCopy

	// ZeroCopyThreshold is the smallest write that may go uncopied. Zero leaves
	// it to the mode.
	ZeroCopyThreshold int

	SharedReceiveQueue bool

	// InlineLimit caps inline sends: zero means the device's limit, and a
	// negative value none.
	InlineLimit int

	// LossTimeout is about how long this end of an RDMA link rides out loss before
	// it ends with ETIMEDOUT. Zero means 4 s.
	LossTimeout time.Duration

	// TrafficClass is the type of service of RDMA packets. On RoCE and InfiniBand,
	// that of the end which connects holds for both directions.
	TrafficClass uint8

	// NoIWARP keeps dials and listeners off iWARP devices, whose connections are
	// TCP connections that a plain server would take for its own. Fallback implies it.
	NoIWARP bool
}

// Patience is how long a dial that has until deadline (zero for no limit) may
// wait for a fast path's peer. Zero means as long as its context allows.
func (c *Config) Patience(deadline time.Time) time.Duration {
	if !c.Fallback {
		return 0
	}
	if deadline.IsZero() {
		return c.HandshakeTimeout
	}
	return max(min(c.HandshakeTimeout, time.Until(deadline)/4), 1)
}
