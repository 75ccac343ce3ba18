//go:build linux

package rxe

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// drop makes both guests drop the incoming packets that match, until restore.
func drop(t *testing.T, match string) (restore func()) {
	one, two := guests(t)
	both := func(script string) {
		a, b := one.start(t, "%s", script), two.start(t, "%s", script)
		a.succeeds()
		b.succeeds()
	}
	both("nft 'add table inet test; add chain inet test incoming { type filter hook input priority 0; }; add rule inet test incoming " + match + " drop'")
	restore = sync.OnceFunc(func() { both("nft delete table inet test") })
	t.Cleanup(restore)
	return restore
}

const (
	allPackets  = "iifname eth0"
	rocePackets = "udp dport 4791"

	secondAddr = "198.18.0.1" // guest one's, on eth1
)

// addSecondAdapters gives each guest a device named second, on eth1.
func addSecondAdapters(t *testing.T, driver string) {
	one, two := guests(t)
	for i, g := range []*guest{one, two} {
		g.change(t, fmt.Sprintf("ip addr add 198.18.0.%d/24 dev eth1; ip link set eth1 up; rdma link add second type %s netdev eth1; chmod a+rw /dev/infiniband/*", i+1, driver),
			"rdma link delete second; ip addr flush eth1; ip link set eth1 down")
	}
}

// flowOnRDMA starts an anchored flow from guest two, and returns once it has moved up.
func flowOnRDMA(t *testing.T) (f flowing, port string) {
	one, two := guests(t)
	_, port = one.serve(t, "peer echo", "")
	f = startFlow(t, two, "", one.addr, port)
	f.reaches("rdma")
	return f, port
}

func TestOnlyRDMAIsDropped(t *testing.T) {
	f, _ := flowOnRDMA(t)
	restore := drop(t, rocePackets)
	f.reaches("tcp")
	restore()
	f.reaches("rdma")
	assert.GreaterOrEqual(t, f.finish(), 3)
	assert.Contains(t, f.output(), "moved to tcp")
}

func TestAdapterIsDeletedUnderAStream(t *testing.T) {
	one, two := guests(t)
	addSecondAdapters(t, "rxe")
	// A dialer names its other adapters once for each link, and only those that are active.
	two.run(t, "until grep -q ACTIVE /sys/class/infiniband/second/ports/1/state; do sleep 0.1; done")
	for name, g := range map[string]*guest{"listener": one, "dialer": two} {
		t.Run(name, func(t *testing.T) {
			f, _ := flowOnRDMA(t)
			g.change(t, "rdma link delete rxe0", addDevice)
			f.reaches("tcp")
			f.reaches("rdma second")
			f.finish()
		})
	}
}

func TestPeerExitsWithoutClose(t *testing.T) {
	one, two := guests(t)
	server, port := one.serve(t, "peer leave", "")
	assert.Contains(t, two.run(t, "peer outlive %s %s:%s", patient, one.addr, port), "read farewell <nil>")
	server.succeeds()
}

func TestTenSecondsOfTotalLoss(t *testing.T) {
	one, two := guests(t)
	anchored, port := flowOnRDMA(t)
	hasty := startFlow(t, two, "", one.addr, port, "-net rdma")
	const lenient = "env SDPNET_LOSS_TIMEOUT=1m"
	_, port = one.serve(t, lenient+" peer echo", "")
	direct := startFlow(t, two, lenient, one.addr, port, "-net rdma")
	hasty.reaches("rdma")
	direct.reaches("rdma")

	restore := drop(t, allPackets)
	time.Sleep(10 * time.Second)
	restore()
	anchored.reaches("tcp")
	anchored.finish()
	direct.finish()
	assert.Equal(t, 1, hasty.wait(), "a direct connection gives up after its LossTimeout")
	assert.Regexp(t, "timed out|reset", hasty.output())
}

func TestSoak(t *testing.T) {
	one, two := guests(t)
	seed, _ := testenv.Seed(t)
	random := rand.New(rand.NewPCG(seed, 0))
	addSecondAdapters(t, "rxe")
	_, port := one.serve(t, "peer echo", "")
	var flows []flowing
	for round := range 12 {
		// Old flows hold off for longer after each failure, so new ones join them.
		f := startFlow(t, two, []string{"", "env SDPNET_SRQ=1", "env SDPNET_ZEROCOPY=read", "env SDPNET_ZEROCOPY=write"}[round%4], one.addr, port)
		f.reaches("rdma")
		if flows = append(flows, f); len(flows) > 3 {
			flows[0].finish()
			flows = flows[1:]
		}
		g, pause := []*guest{one, two}[random.IntN(2)], time.Duration(random.Int64N(int64(4*time.Second)))
		if kind := random.IntN(3); kind == 0 {
			g.run(t, "rdma link delete rxe0; sleep %f; %s", pause.Seconds(), addDevice)
		} else {
			restore := drop(t, []string{allPackets, rocePackets}[kind-1])
			time.Sleep(pause)
			restore()
		}
	}
	for _, f := range flows {
		f.finish()
	}
}
