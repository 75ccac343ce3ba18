//go:build linux

package rxe

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
)

// serve starts an echo server, and returns the port that it listens on.
func (g *guest) serve(t *testing.T, command, host string) (*job, string) {
	t.Helper()
	port := fmt.Sprint(newPort())
	j := g.start(t, "exec %s %s", command, net.JoinHostPort(host, port))
	j.expect("listening on")
	return j, port
}

// connections returns the dial role's line for each.
func connections(t *testing.T, output string) []string {
	t.Logf("emulated:\n%s", output)
	return strings.Split(strings.TrimSpace(output), "\n")
}

func TestTCPPicksRDMA(t *testing.T) {
	one, two := guests(t)
	server, port := one.serve(t, "peer echo", "")
	for _, host := range []string{one.addr, one.addr6} {
		for _, line := range connections(t, two.run(t, "peer dial -up -n 3 %s %s", patient, net.JoinHostPort(host, port))) {
			f := strings.Fields(line)
			assert.Equal(t, []string{"connected", "rdma", net.JoinHostPort(host, port)}, f[:3])
			assert.Equal(t, strings.Join(f[1:4], " "), server.expect("accepted"), "both ends agree on the addresses")
		}
	}
	assert.Contains(t, two.run(t, "SDPNET_TRANSPORTS=tcp peer dial %s:%s", one.addr, port), "connected tcp")
	assert.Equal(t, 7, strings.Count(server.output(), "accepted"), "no phantom client reaches Accept")
}

func TestPlainServerGetsTCP(t *testing.T) {
	one, two := guests(t)
	server, port := one.serve(t, "peer echo -net plain", "")
	for _, line := range connections(t, two.run(t, "peer dial -n 2 %s %s:%s", patient, one.addr, port)) {
		assert.Regexp(t, "connected tcp.*nothing serves that port over RDMA", line)
		assert.Equal(t, "100 <nil>", server.expect("ended"))
	}
	assert.Equal(t, 2, strings.Count(server.output(), "accepted"))
}

func TestHostWithoutDeviceGetsTCP(t *testing.T) {
	one, two := guests(t)
	one.change(t, "rdma link delete rxe0", addDevice)
	_, bound := one.serve(t, "peer echo", one.addr)
	_, port := one.serve(t, "peer echo", "")
	early := []string{port, bound} // listeners that must take up the adapter when it comes
	lines := connections(t, two.run(t, "peer dial -n 2 %s:%s", one.addr, port))
	assert.Regexp(t, "connected tcp.*did not answer over RDMA", lines[0])
	assert.NotContains(t, lines[0], "remembered")
	assert.Regexp(t, "connected tcp.*remembered", lines[1])

	_, port = two.serve(t, "peer echo", "")
	assert.Regexp(t, "connected tcp.*no RDMA device", one.run(t, "peer dial %s:%s", two.addr, port))
	strict := one.start(t, "peer dial -net rdma %s:%s", two.addr, port)
	assert.Equal(t, 1, strict.wait())
	assert.Contains(t, strict.output(), "rdma link add")

	one.run(t, addDevice)
	for _, port := range early {
		two.run(t, "until peer dial -up %s:%s; do sleep 0.2; done", one.addr, port)
	}
}

func TestPublicAddressGetsTCP(t *testing.T) {
	one, two := guests(t)
	const public = "198.51.100.1" // reserved for documentation, and here on guest one
	one.change(t, "ip addr add "+public+"/32 dev eth0", "ip addr del "+public+"/32 dev eth0")
	two.change(t, "ip route add "+public+" via "+one.addr, "ip route del "+public)
	_, port := one.serve(t, "peer echo", "")
	assert.Regexp(t, "connected tcp.*on-link and private", two.run(t, "peer dial %s %s:%s", patient, public, port))
	assert.Contains(t, two.run(t, "peer dial -net rdma %s:%s", public, port), "connected rdma")
}

func TestListenerServesOnlyItsAddress(t *testing.T) {
	one, two := guests(t)
	one.change(t, "ip addr add 192.0.2.101/24 dev eth0", "ip addr del 192.0.2.101/24 dev eth0")
	for _, c := range []struct{ network, bound, dialed string }{
		{"tcp", "127.0.0.1", one.addr},
		{"tcp", "::1", one.addr6},
		{"tcp", "192.0.2.101", one.addr},
		{"tcp4", "", one.addr6},
		{"tcp6", "", one.addr},
	} {
		t.Run(c.network+" "+c.bound, func(t *testing.T) {
			server, port := one.serve(t, "peer echo -net "+c.network, c.bound)
			for _, network := range []string{"rdma", "tcp"} {
				client := two.start(t, "peer dial -net %s %s", network, net.JoinHostPort(c.dialed, port))
				assert.Equal(t, 1, client.wait())
				assert.Contains(t, client.output(), "connection refused")
			}
			assert.NotContains(t, server.output(), "accepted")
		})
	}
}

func TestSquatterGetsNothing(t *testing.T) {
	one, two := guests(t)
	owner, port := one.serve(t, "peer echo -net plain", "")
	thief := one.start(t, "exec %s peer squat 0.0.0.0:%s", asNobody, port)
	thief.expect("listening on")

	assert.Equal(t, 1, two.start(t, "peer dial -net rdma -timeout 10s %s:%s", one.addr, port).wait())
	assert.Equal(t, "nothing", thief.expect("outcome"))
	assert.Regexp(t, "^0 ", owner.expect("ended"), "the challenge sends the owner no byte")
	assert.Contains(t, two.run(t, "peer dial -wait 5s %s:%s", one.addr, port), "connected tcp")
	assert.Equal(t, "100 <nil>", owner.expect("ended"))
}

func TestListenerOutlastsSquatter(t *testing.T) {
	one, two := guests(t)
	port := newPort()
	thief := one.start(t, "exec %s peer squat 0.0.0.0:%d", asNobody, port)
	thief.expect("listening on")
	one.start(t, "exec peer echo 0.0.0.0:%d", port).expect("listening on")
	assert.Contains(t, two.run(t, "peer dial -wait 2s %s:%d", one.addr, port), "connected tcp")
	thief.signal("USR1")
	assert.NotContains(t, thief.succeeds(), "delivered")
	two.run(t, "until peer dial -net rdma %s:%d; do sleep 0.2; done", one.addr, port)
}

func TestWildcardServesEveryAdapter(t *testing.T) {
	one, two := guests(t)
	const second = "203.0.113.1"
	server, port := one.serve(t, "peer echo", "")
	one.change(t, "ip link add extra type dummy; ip addr add "+second+"/24 dev extra; ip link set extra up; rdma link add rxe1 type rxe netdev extra",
		"rdma link delete rxe1; ip link del extra")

	var adapters []sdpnet.Adapter
	require.NoError(t, json.Unmarshal([]byte(one.run(t, "sdpcat devices -json")), &adapters))
	found := map[string]string{}
	for _, a := range adapters {
		found[a.Name] = fmt.Sprint(a.Ports[0].Interfaces, a.Addrs[0])
	}
	assert.Equal(t, map[string]string{"rxe0": "[eth0] " + one.addr, "rxe1": "[extra] " + second}, found)

	assert.Contains(t, one.run(t, "peer dial -net rdma %s:%s", second, port), "connected rdma")
	assert.Contains(t, server.expect("accepted"), "rdma "+second)
	assert.Contains(t, two.run(t, "peer dial -net rdma %s:%s", one.addr, port), "connected rdma")
	assert.Contains(t, server.expect("accepted"), "rdma "+one.addr)
}

func TestEveryWorkerOfAPortGetsRDMA(t *testing.T) {
	one, two := guests(t)
	port := newPort()
	var workers []*job
	for range 4 {
		workers = append(workers, one.start(t, "exec peer echo -reuse :%d", port))
	}
	for _, w := range workers {
		w.expect("listening on")
	}
	accepted := func(w *job) int { return strings.Count(w.output(), "accepted") }
	dials := 0
	for ; slices.ContainsFunc(workers, func(w *job) bool { return accepted(w) == 0 }); dials += 12 {
		require.Less(t, dials, 120, "a worker gets no connection")
		assert.Equal(t, 12, strings.Count(two.run(t, "peer dial -up -n 12 %s %s:%d", patient, one.addr, port), "connected rdma"))
	}
	for _, w := range workers {
		dials -= accepted(w)
	}
	assert.Zero(t, dials, "no phantom client reaches Accept")
}

func TestSetuid(t *testing.T) {
	const reason = "changed its user"
	one, two := guests(t)
	first, port := one.serve(t, "env SDPNET_DEBUG=1 peer echo -setuid first", "")
	assert.Regexp(t, "connected tcp.*nothing serves that port", two.run(t, "peer dial %s %s:%s", patient, one.addr, port))
	assert.Contains(t, first.output(), reason)

	later, port := one.serve(t, "env SDPNET_DEBUG=1 peer echo -setuid prompted", "")
	f := startFlow(t, two, "", one.addr, port)
	f.reaches("rdma")
	later.signal("USR1")
	assert.Equal(t, "<nil>", later.expect("setuid"))
	f.reaches("tcp")
	assert.Contains(t, two.run(t, "peer dial %s %s:%s", patient, one.addr, port), "connected tcp")
	f.finish()
	assert.Contains(t, later.output(), reason)
	one.change(t, "rdma link delete rxe0", addDevice) // which waits until the process has let go
}
