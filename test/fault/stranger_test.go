//go:build linux

package fault

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// These tests start a process, and have another user call at that process's Unix sockets,
// in a network namespace of their own.

// A yard is a network namespace with a pest in it.
type yard struct {
	*testenv.Network
	t    *testing.T
	pest testenv.Pest
}

func newYard(t *testing.T) yard {
	network := testenv.NewNetwork(t)
	return yard{Network: network, t: t, pest: network.StartPest(stranger)}
}

func (y yard) start(spec testenv.Spec) (r remote) {
	y.Inside(func() { r = startAs(y.t, spec) })
	return r
}

func TestDescriptorsSentToARendezvousCostOnlyTheFastPath(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	server.do("limit", "descriptors", 1024)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	client := y.start(testenv.Spec{})
	client.do("dial", testnet.Auto, address)
	client.do("move-up")

	y.pest.Plague(server.Process, "@sdpnet/", 300)
	testenv.RequireUnharmed(t, server.Process)
	client.do("round-trip", 200_000)
	y.start(testenv.Spec{}).do("visit", testnet.Auto, address)
	server.do("close-listener")
	address = server.serve(testnet.Auto, "127.0.0.1:0")
	client.do("visit", testnet.Auto, address)

	y.pest.Kill()
	y.start(testenv.Spec{}).reaches(testnet.Auto, address, "shm")
}

func TestDescriptorsSentToAWaitingDialerCostOnlyTheFastPath(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server, client := y.start(testenv.Spec{}), y.start(testenv.Spec{Env: []string{eager}})
	client.do("dial", testnet.Auto, server.do("listen", testnet.Auto, "127.0.0.1:0"))
	server.do("accept")
	y.pest.Plague(client.Process, "@sdpnet-anchor/", 100)
	testenv.RequireUnharmed(t, client.Process)
	server.do("echo")
	client.do("round-trip", 200_000)
	client.do("close")
}

func TestDescriptorsSentToTheListingSocketHangNoClose(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	client := y.start(testenv.Spec{})
	client.do("dial", testnet.Auto, address)
	client.do("move-up")
	y.pest.Plague(client.Process, "@sdpnet-ls/", 40)
	for range 3 {
		client.do("round-trip", 1000)
		client.do("close")
		time.Sleep(100 * time.Millisecond)
		client.do("dial", testnet.Auto, address)
	}
	testenv.RequireUnharmed(t, client.Process)
}

func TestIdleTrunksLeaveAServerItsDescriptors(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	server.do("limit", "descriptors", 1024)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	made := y.start(testenv.Spec{UID: stranger}).do("make-trunks", server.SocketName("@sdpnet/"), 600)
	require.Positive(t, number(made), "the stranger's trunks are not well made")
	y.pest.Idle(server.Process, "@sdpnet/", 600)
	testenv.RequireUnharmed(t, server.Process)
	client := y.start(testenv.Spec{})
	client.do("hold", testnet.Auto, address, 800)
	client.do("carry", 100)
	client.do("visit", "shm", address) // its own user is not charged for them
}

// makeTrunks makes as many of n trunks as the listener allows, and opens no link on them.
func makeTrunks(name string, n int) (made int) {
	loopback := netip.MustParseAddr("127.0.0.1")
	for range n {
		c, err := host.Here.DialUnix(name)
		if err != nil {
			continue
		}
		if trunk, _, err := shm.Connect(context.Background(), c, shm.Route{Source: loopback, Destination: loopback}, 0); err == nil {
			_, _ = trunk.Open() // with no request, so that only this end counts it
			made++
		}
	}
	return made
}
