//go:build linux

package fault

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// onFirewalls runs f where it may set rules: in a namespace of its own, and for
// RDMA, whose adapters cannot follow it there, in a guest.
func onFirewalls(t *testing.T, f func(t *testing.T, fast fastPath)) {
	t.Run("shm", func(t *testing.T) {
		f(t, fastPath{t: t, transport: "shm", host: "127.0.0.1", network: testenv.NewNetwork(t)})
	})
	if testenv.Slow() {
		t.Run("rdma", func(t *testing.T) { f(t, fastPath{t: t, transport: "rdma", host: testenv.Host(t, "rdma")}) })
	}
}

// rule applies an nftables rule to what is sent to address, until the test ends.
// kind is "filter" or "nat".
func (f fastPath) rule(kind, address, rule string) {
	f.t.Helper()
	table := "ip test" + portOf(address)
	text := fmt.Sprintf("table %s { chain out { type %s hook output priority -100; tcp dport %s %s; }; }", table, kind, portOf(address), rule)
	if f.network != nil {
		f.network.Run("nft -f -", "%s", text)
		return
	}
	testenv.Run(f.t, "nft -f -", "%s", text)
	f.t.Cleanup(func() { testenv.Run(f.t, "nft -f -", "delete table %s", table) })
}

// translated checks that a rule, which sends one listener's port to another's,
// decides who is reached. The client has used both before the rule is made.
func translated(t *testing.T, fast fastPath, rule func(port string) string) {
	listeners := []struct{ bypassed, reached string }{
		{testnet.Auto, testnet.Auto}, {testnet.Auto, "tcp"}, {"sdp", "tcp"}, {"sdp", testnet.Auto},
	}
	for _, c := range testenv.Scale(listeners, listeners[:1]) {
		bypassed, reached, known := fast.start(), fast.start(), fast.startAs(testenv.Spec{Env: []string{longTimeout}})
		dialed, port := bypassed.serve(c.bypassed, fast.anyPort()), portOf(reached.serve(c.reached, ":0"))
		fast.movesUp(known, dialed)
		known.do("hold", testnet.Auto, dialed, 1)
		known.do("hold", testnet.Auto, fast.host+":"+port, 1)
		known.do("carry", 300_000)
		before := [2]int{number(bypassed.do("accepted")), number(reached.do("accepted"))}

		fast.rule("nat", dialed, rule(port))
		for _, client := range []remote{known, fast.start()} {
			client.do("dial", testnet.Auto, dialed)
			for range 3 { // it is long enough to move, if it will
				client.do("round-trip", 200_000)
			}
		}
		require.Equal(t, before[0], number(bypassed.do("accepted")), "%+v", c)
		require.Equal(t, before[1]+2, number(reached.do("accepted")), "%+v", c)
	}
}

func TestDNATLeadsToTheBackend(t *testing.T) {
	onFirewalls(t, func(t *testing.T, fast fastPath) {
		translated(t, fast, func(port string) string { return "dnat to " + fast.host + ":" + port })
	})
}

func TestRedirectLeadsToTheSidecar(t *testing.T) {
	onFirewalls(t, func(t *testing.T, fast fastPath) {
		translated(t, fast, func(port string) string { return "redirect to :" + port })
	})
}

func TestRuleThatRejectsAUser(t *testing.T) {
	onFirewalls(t, func(t *testing.T, fast fastPath) {
		server, address := fast.serve()
		as := func(uid int) remote { return fast.startAs(testenv.Spec{UID: uid}) }
		known, unknown, allowed := as(stranger), as(stranger), as(otherStranger)
		known.do("dial", testnet.Auto, address)
		known.do("move-up")

		fast.rule("filter", address, fmt.Sprintf("meta skuid %d tcp flags syn reject with tcp reset", stranger))
		networks := []string{testnet.Auto, "sdp", fast.transport}
		for _, network := range networks {
			for _, client := range []remote{unknown, known} {
				_, err := client.try("dial", network, address)
				require.ErrorContains(t, err, "refused", network)
			}
		}
		require.Equal(t, "1", server.do("accepted"))
		for _, network := range networks {
			require.True(t, onTransport(allowed.do("stay", network, address), fast.transport), network)
		}
		require.Equal(t, "4", server.do("accepted"), "the server sees no connection but the clients' own")
	})
}
