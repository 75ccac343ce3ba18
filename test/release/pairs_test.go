//go:build linux

package release

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// eachPair runs f for each client network with each server network, and with
// the released program at either end. Where it is at both, the test shows that
// what it asks did work in the release.
func eachPair(t *testing.T, clients, servers []string, f func(t *testing.T, client, server end)) {
	pairs := [][2]version{{released, current}, {current, released}}
	if !testenv.Slow() || testenv.Long() {
		pairs = append(pairs, [2]version{released, released})
	}
	for _, versions := range pairs {
		for _, client := range clients {
			for _, server := range servers {
				t.Run(fmt.Sprintf("%s %s to %s %s", versions[0], client, versions[1], server), func(t *testing.T) {
					f(t, end{version: versions[0], network: client}, end{version: versions[1], network: server})
				})
			}
		}
	}
}

func (e end) onTCP() bool { return strings.HasPrefix(e.network, "tcp") }

// expected returns the transport between two ends that share the one named fast. Two
// releases need not be able to move a stream.
func expected(client, server end, fast string) []string {
	if client.version != server.version && client.onTCP() && server.onTCP() {
		return []string{fast, "tcp"}
	}
	return []string{fast}
}

// exchangeOnSHM is exchange for ends on one host. The two releases have no layout of
// shared memory in common, so where either end needs it the dial must fail, and say why.
func exchangeOnSHM(t *testing.T, client, server end, address string) {
	t.Helper()
	if client.version == server.version || client.onTCP() && server.onTCP() {
		exchange(t, client, server, address, expected(client, server, "shm")...)
		return
	}
	dialer, _ := meet(t, client, server, address)
	require.Error(t, dialer.Wait(t))
	require.Zero(t, dialer.received.Offset)
	require.Contains(t, dialer.said(), "no common protocol version")
}

func TestSharedMemory(t *testing.T) {
	for address, family := range map[string]string{"127.0.0.1:0": "tcp4", "[::1]:0": "tcp6"} {
		t.Run(family, func(t *testing.T) {
			networks := []string{"tcp", family, "sdp", "shm"}
			eachPair(t, networks, networks, func(t *testing.T, client, server end) {
				exchangeOnSHM(t, client, server, address)
			})
		})
	}
}

func TestUnixSocket(t *testing.T) {
	eachPair(t, []string{"unix"}, []string{"unix"}, func(t *testing.T, client, server end) {
		want := "shm"
		if client.version != server.version {
			want = "unix"
		}
		exchange(t, client, server, filepath.Join(t.TempDir(), "s"), want)
	})
}

func TestFastPathsTurnedOff(t *testing.T) {
	off := []string{"SDPNET_TRANSPORTS=tcp"}
	eachPair(t, []string{"tcp"}, []string{"tcp"}, func(t *testing.T, client, server end) {
		exchange(t, client.with(off...), server, "127.0.0.1:0", "tcp")
		exchange(t, client, server.with(off...), "127.0.0.1:0", "tcp")
	})
}

func TestBetweenUsers(t *testing.T) {
	networks := []string{"tcp", "sdp", "shm"}
	eachPair(t, networks, networks, func(t *testing.T, client, server end) {
		client.uid, server.uid = 54321, 54322
		exchangeOnSHM(t, client, server.with("SDPNET_DIRECT_FROM_ANY_USER=1"), "127.0.0.1:0")
	})
}

func TestRDMA(t *testing.T) {
	address := net.JoinHostPort(testenv.Host(t, "rdma"), "0")
	networks := []string{"tcp", "sdp", "rdma"}
	eachPair(t, networks, networks, func(t *testing.T, client, server end) {
		if client.network != "rdma" && server.network != "rdma" {
			client = client.with("SDPNET_TRANSPORTS=rdma,tcp") // as if on another host
		}
		exchange(t, client, server, address, expected(client, server, "rdma")...)
	})
}
