package sdpnet

import (
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
)

// Options tune a [Dialer] or a [ListenConfig]. The zero value is the default.
type Options struct {
	// Transports, if not empty, narrows what the network allows, as
	// SDPNET_TRANSPORTS does. The order does not matter.
	Transports []Transport

	// Ports and Peers, if not empty, choose which connections of the network "tcp"
	// may leave TCP: those whose listener has one of the ports, and whose other end
	// has an address in one of the prefixes. SDPNET_PORTS and SDPNET_PEERS narrow
	// them further. A listener on any network also refuses direct dials from other peers.
	Ports []PortRange
	Peers []netip.Prefix

	// Logger receives each choice of path and each move, at debug level. If it is
	// nil, nothing is logged unless SDPNET_DEBUG is on.
	Logger *slog.Logger

	// UpgradeUnix lets the "unix" network use shared memory when both ends set
	// it. Plain clients are still served, and the socket file's permissions
	// still decide who connects. An upgraded connection is not a *net.UnixConn,
	// so it passes no descriptors or credentials.
	UpgradeUnix bool

	// Rendezvous is a directory that containers on one host share. With it at both
	// ends, a "tcp" connection between two network namespaces can move to shared
	// memory. A dial to a private or on-link address then gives this package's type,
	// until the server has proved plain. The default is SDPNET_RENDEZVOUS. See
	// docs/containers.md.
	Rendezvous string

	// DirectFromAnyUser lets every local user connect to a "tcp" listener over shared
	// memory without passing the firewall. Without it, another user's direct dial must
	// also reach the listener by TCP. SDPNET_DIRECT_FROM_ANY_USER=on sets it too.
	DirectFromAnyUser bool

	// HandshakeTimeout is how long the first dial to a listener on another host waits
	// to learn whether that is ours. The default is SDPNET_HANDSHAKE_TIMEOUT, or else
	// 300 ms. It is never over a quarter of the time that the dial has left. It also
	// bounds the wait for a listener that takes only direct connections, and the
	// handshake of UpgradeUnix.
	HandshakeTimeout time.Duration

	// RDMAAnyAddress lets a "tcp" connection use RDMA with any address, not only
	// with on-link and private ones. It is needed at each end whose peer has another.
	RDMAAnyAddress bool

	// ZeroCopy chooses how large writes travel over RDMA.
	ZeroCopy ZeroCopyMode

	// ZeroCopyThreshold is the smallest write that may go uncopied. Zero leaves
	// it to the mode.
	ZeroCopyThreshold int

	// SharedReceiveQueue makes RDMA connections draw on one pool of receive
	// buffers for each adapter, where the adapter can.
	SharedReceiveQueue bool

	// InlineLimit caps the size of RDMA sends that are copied into the work
	// request. Zero means 256 bytes, or the adapter's limit if that is less. A negative
	// value means no inline sends.
	InlineLimit int

	// LossTimeout is about how long this end of a direct RDMA connection rides out
	// lost packets before it fails with ETIMEDOUT. The default is
	// SDPNET_LOSS_TIMEOUT, or else 4 s. An adapter can only halve or double that, so
	// the nearest such time is used. A lost packet may wait a seventh of it.
	LossTimeout time.Duration

	// TrafficClass is the type-of-service byte of RDMA packets: four times the
	// DSCP. The default is SDPNET_TRAFFIC_CLASS, or else under "tcp" the socket's IP_TOS.
	// Set it at both ends: the one that connects the queue pair decides.
	TrafficClass uint8
}

// ZeroCopyMode says whether large RDMA writes skip the copy, and how.
type ZeroCopyMode uint8

// The zero-copy modes.
const (
	ZeroCopyAuto  ZeroCopyMode = iota // as SDPNET_ZEROCOPY says, or else where it should win
	ZeroCopyRead                      // the receiver reads from the writer's buffer
	ZeroCopyWrite                     // the sender writes into the reader's buffer
	ZeroCopyOff                       // always copy
)

// String returns the mode's name in SDPNET_ZEROCOPY.
func (m ZeroCopyMode) String() string { return config.ZeroCopy(min(m, ZeroCopyOff)).String() }

// PortRange is the ports from First to Last. For one port, set both to it.
type PortRange struct{ First, Last uint16 }

// resolve returns the settings of one call on a network that offers those transports.
func (o *Options) resolve(offered config.TransportSet) (*config.Config, error) {
	c := &config.Config{
		Offered: offered, Allowed: offered,
		Log:                o.Logger,
		HandshakeTimeout:   o.HandshakeTimeout,
		DirectFromAnyUser:  o.DirectFromAnyUser,
		Rendezvous:         o.Rendezvous,
		AnyAddress:         o.RDMAAnyAddress,
		ZeroCopy:           config.ZeroCopy(min(o.ZeroCopy, ZeroCopyOff)),
		ZeroCopyThreshold:  max(o.ZeroCopyThreshold, 0),
		SharedReceiveQueue: o.SharedReceiveQueue,
		InlineLimit:        o.InlineLimit,
		LossTimeout:        max(o.LossTimeout, 0),
		TrafficClass:       o.TrafficClass,
	}
	c.NoIWARP = offered.Has(config.TCP)
	if len(o.Transports) > 0 {
		var set config.TransportSet
		for _, t := range o.Transports {
			set |= 1 << t
		}
		c.Allowed &= set
	}
	if len(o.Ports) > 0 {
		c.Ports = make([][]config.PortRange, 1)
		for _, r := range o.Ports {
			c.Ports[0] = append(c.Ports[0], config.PortRange(r))
		}
	}
	if len(o.Peers) > 0 {
		c.Peers = [][]netip.Prefix{slices.Clone(o.Peers)}
	}
	return c, c.ApplyEnvironment()
}
