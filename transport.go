package sdpnet

import (
	"fmt"
	"net"
	"slices"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/sdpgo/bridge"
)

// Transport is what carries a connection's bytes.
type Transport uint8

// The transports.
const (
	TCP   Transport = iota // the kernel's
	SHM                    // shared memory
	RDMA                   // InfiniBand, RoCE or iWARP
	Other                  // a Unix socket, a pipe, or a wrapper that hides its connection
)

var transportNames = []string{TCP: "tcp", SHM: "shm", RDMA: "rdma", Other: "other"}

// String returns "tcp", "shm", "rdma" or "other".
func (t Transport) String() string { return transportNames[min(t, Other)] }

// MarshalText returns the same as String.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads what String returns.
func (t *Transport) UnmarshalText(text []byte) error {
	i := slices.Index(transportNames, string(text))
	if i < 0 {
		return fmt.Errorf("sdpnet: unknown transport %q: use shm, rdma or tcp", text)
	}
	*t = Transport(i)
	return nil
}

// TransportOf returns the transport that was chosen for c: the one that its stream
// is on, or will move to once it is in use. [InfoOf] tells where it is now. It sees
// through *tls.Conn, and any other wrapper that has a NetConn method.
func TransportOf(c net.Conn) Transport {
	switch c := unwrap(c).(type) {
	case *conn:
		return Transport(c.record.Transport)
	case *anchoredConn:
		return Transport(c.stream.Chosen())
	case *net.TCPConn:
		if known := bridge.ConnOf(c); known != nil {
			return Transport(known.Chosen())
		}
		return TCP
	}
	return Other
}

func unwrap(c net.Conn) net.Conn {
	for range 16 { // a wrapper might return itself
		w, ok := c.(interface{ NetConn() net.Conn })
		if !ok {
			break
		}
		c = w.NetConn()
	}
	return c
}

// parseNetwork returns the transports that a network may use, which are none if
// it is not ours, and the network of package net that holds its port.
func parseNetwork(network string) (config.TransportSet, string) {
	switch network {
	case "tcp", "tcp4", "tcp6":
		return config.AllTransports, network
	case "sdp":
		return config.FastTransports, "tcp"
	case "shm":
		return 1 << SHM, "tcp"
	case "rdma":
		return 1 << RDMA, "tcp"
	}
	return 0, network
}
