//go:build linux

package rxe

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestUnequalMTUs(t *testing.T) {
	one, two := guests(t)
	for name, g := range map[string]*guest{"listener": one, "dialer": two} {
		t.Run("smaller at the "+name, func(t *testing.T) {
			g.change(t, "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000")
			drop(t, rocePackets+" meta length gt 1500") // as a real interface would
			transfer{network: "rdma", up: 1 << 20, down: 1 << 20}.run(t)
			_, port := one.serve(t, "peer echo", "")
			assert.Contains(t, two.run(t, "peer dial -up -bulk 1 %s %s:%s", patient, one.addr, port), "connected rdma")
		})
	}
}

// The first link dies of its first large packet, and the next keeps to small ones.
func TestSmallerMTUOnThePath(t *testing.T) {
	one, two := guests(t)
	drop(t, rocePackets+" meta length gt 1500")
	_, port := one.serve(t, "peer echo", "")
	assert.Contains(t, two.run(t, "peer dial -up -bulk 1 %s %s:%s", patient, one.addr, port), "connected rdma")
}
