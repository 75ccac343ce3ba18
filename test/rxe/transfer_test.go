//go:build linux

package rxe

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// randomFile makes a file that both guests can read, and returns its checksum.
func randomFile(t *testing.T, size int) (path, sum string) {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Int()), byte(rand.Int())}).Read(data)
	f, err := os.CreateTemp(filepath.Join(pair.dir, "out"), "data")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.Remove(f.Name()) })
	_, err = f.Write(data)
	require.NoError(t, err)
	require.NoError(t, f.Close())
	return "$OUT/" + filepath.Base(f.Name()), fmt.Sprintf("%x", sha256.Sum256(data))
}

// transfer is a run of sdpcat from guest two to guest one.
type transfer struct {
	network  string
	env      string // for both ends, such as SDPNET_SRQ=1
	host     string // to dial, if not the IPv4 address
	up, down int    // bytes to the listener, and from it
}

// run checks that both ends use RDMA, end cleanly and get the right bytes.
func (x transfer) run(t *testing.T) {
	one, two := guests(t)
	port := newPort()
	up, upSum := randomFile(t, x.up)
	down, downSum := randomFile(t, x.down)
	if x.host == "" {
		x.host = one.addr
	}
	server := one.start(t, "%s sdpcat -v -net %s -l %d <%s | sha256sum", x.env, x.network, port, down)
	server.expect("listening on")
	client := two.run(t, "%s sdpcat -v -net %s %s %d <%s | sha256sum", x.env, x.network, x.host, port, up)
	assert.Contains(t, client, " over rdma")
	assert.Contains(t, client, downSum)
	assert.Contains(t, server.succeeds(), " over rdma")
	assert.Contains(t, server.output(), upSum)
}

func TestSdpcatCarries32MiB(t *testing.T) {
	transfer{network: "rdma", up: 32 << 20}.run(t)
}

func TestBothDirectionsAtOnce(t *testing.T) {
	one, _ := guests(t)
	const size = 2<<20 + 1
	t.Run("IPv6", transfer{network: "sdp", host: one.addr6, up: size, down: size}.run)
	t.Run("shared receive queue", transfer{network: "rdma", env: "SDPNET_SRQ=1", up: size, down: size}.run)
	t.Run("no buffers to spare", transfer{network: "rdma", env: "SDPNET_RDMA_BUFFER_MIB=0", up: size / 8, down: size / 8}.run)
}

func TestLinkLocalAddress(t *testing.T) {
	transfer{network: "rdma", host: "fe80::ff:fe00:1%eth0", up: 1000, down: 1000}.run(t)
}

func TestWiresharkReadsTheMessages(t *testing.T) {
	one, two := guests(t)
	const up, down = 1<<20 + 17, 333
	c := startCapture(t)
	transfer{network: "rdma", env: "SDPNET_ZEROCOPY=off", up: up, down: down}.run(t)

	const (
		sendFirst, sendMiddle, sendOnly   = 0, 1, 4
		disConn, chRcvBuf, chRcvAck, data = 0x02, 0x0b, 0x0c, 0xff
		overhead                          = 8 + 12 + 4 // UDP, the transport header and its checksum
		bsdh                              = "infiniband_sdp.bsdh."
	)
	type direction struct {
		psns              map[int]bool
		ids               map[int]int
		seq, ack, payload int
		length, carried   int // of the message in progress
	}
	from := map[string]*direction{}
	for _, addr := range []string{one.addr, two.addr} {
		from[addr] = &direction{psns: map[int]bool{}, ids: map[int]int{}}
	}
	for _, p := range c.packets("ip && infiniband.bth.opcode <= 4", "ip.src", "ip.dst", "udp.length", "infiniband.bth.opcode",
		"infiniband.bth.psn", "infiniband.bth.padcnt", bsdh+"mid", bsdh+"len", bsdh+"mseq", bsdh+"mseqack", bsdh+"bufs") {
		d, opcode, psn := from[p["ip.src"]], p.number(t, "infiniband.bth.opcode"), p.number(t, "infiniband.bth.psn")
		if d.psns[psn] {
			continue // sent again
		}
		d.psns[psn] = true
		if opcode == sendFirst || opcode == sendOnly {
			d.seq++
			require.Equal(t, d.seq, p.number(t, bsdh+"mseq"), p)
			ack := p.number(t, bsdh+"mseqack")
			require.True(t, d.ack <= ack && ack <= from[p["ip.dst"]].seq, "mseq_ack in %v", p)
			require.LessOrEqual(t, p.number(t, bsdh+"bufs"), 24)
			d.ack, d.length, d.carried = ack, p.number(t, bsdh+"len"), 0
			id := p.number(t, bsdh+"mid")
			if d.ids[id]++; id == data {
				require.False(t, d.ids[disConn] > 0 && d.length > 16, "payload after DisConn")
				d.payload += d.length - 16
			}
		}
		d.carried += p.number(t, "udp.length") - overhead - p.number(t, "infiniband.bth.padcnt")
		if opcode != sendFirst && opcode != sendMiddle {
			require.Equal(t, d.length, d.carried, "length of the message that ends in %v", p)
		}
	}
	dialer, listener := from[two.addr], from[one.addr]
	t.Logf("messages by ID: dialer %v, listener %v", dialer.ids, listener.ids)
	assert.Equal(t, up, dialer.payload)
	assert.Equal(t, down, listener.payload)
	grown := dialer.ids[chRcvBuf]
	assert.Positive(t, grown)
	assert.Equal(t, map[int]int{data: dialer.seq - grown - 1, chRcvBuf: grown, disConn: 1}, dialer.ids)
	assert.Equal(t, map[int]int{data: listener.seq - grown - 1, chRcvAck: grown, disConn: 1}, listener.ids)

	for _, p := range c.packets("tcp.len > 0", "ip.src", "tcp.len") {
		assert.Equal(t, packet{"ip.src": one.addr, "tcp.len": "16"}, p, "TCP carries only the listener's proof")
	}
}

func TestTrafficClassOnTheWire(t *testing.T) {
	one, two := guests(t)
	for name, c := range map[string]struct{ env, flags, dscp string }{
		"option": {"env SDPNET_TRAFFIC_CLASS=104", "-net rdma", "26"},
		"socket": {"", "-tos 72", "18"},
	} {
		t.Run(name, func(t *testing.T) {
			_, port := one.serve(t, c.env+" peer echo "+c.flags, one.addr)
			capture := startCapture(t)
			two.run(t, "%s peer dial -up %s %s %s:%s", c.env, c.flags, patient, one.addr, port)
			seen := map[string]bool{}
			for _, p := range capture.packets("ip && infiniband.bth.opcode <= 17", "ip.src", "ip.dsfield.dscp") {
				seen[p["ip.src"]+" "+p["ip.dsfield.dscp"]] = true
			}
			assert.Equal(t, map[string]bool{one.addr + " " + c.dscp: true, two.addr + " " + c.dscp: true}, seen)
		})
	}
}

func TestReleasedPeers(t *testing.T) {
	one, two := guests(t)
	bin := filepath.Join(pair.dir, "sdpcats")
	require.NoError(t, os.Mkdir(bin, 0o755))
	text, err := exec.Command("../../scripts/released", "sdpcats", bin).CombinedOutput()
	require.NoError(t, err, "%s", text)
	const size = 200_000
	up, upSum := randomFile(t, size)
	down, downSum := randomFile(t, size)
	networks := []string{"tcp", "sdp", "rdma"}
	for server, client := range map[string]string{"released": "current", "current": "released"} {
		for _, served := range networks {
			for _, dialed := range networks {
				t.Run(fmt.Sprint(client, " ", dialed, " to ", server, " ", served), func(t *testing.T) {
					port := newPort()
					listener := one.start(t, "%s/%s -v -net %s -l %d <%s | sha256sum", bin, server, served, port, down)
					listener.expect("listening on")
					said := two.run(t, "SDPNET_HANDSHAKE_TIMEOUT=1m %s/%s -v -net %s %s %d <%s | sha256sum", bin, client, dialed, one.addr, port, up)
					assert.Contains(t, said, downSum)
					assert.Contains(t, listener.succeeds(), upSum)
					if served != "tcp" || dialed != "tcp" { // two releases need not be able to move a stream
						assert.Contains(t, said, " over rdma")
					}
				})
			}
		}
	}
}

func TestRedisThroughProxies(t *testing.T) {
	one, two := guests(t)
	redis, between, local := newPort(), newPort(), newPort()
	one.start(t, "exec redis-server --bind 127.0.0.1 --port %d --save ''", redis).expect("Ready to accept")
	far := one.start(t, "exec sdpcat proxy -v -listen-net rdma :%d 127.0.0.1:%d", between, redis)
	near := two.start(t, "exec sdpcat proxy -v -net rdma 127.0.0.1:%d %s:%d", local, one.addr, between)
	far.expect("listening on")
	near.expect("listening on")

	out := two.run(t, "redis-benchmark -p %d -c 8 -n 200 -d 3000 -t set,get,incr --csv", local)
	t.Logf("emulated:\n%s", out)
	assert.Equal(t, "200", strings.TrimSpace(two.run(t, "redis-cli -p %d get counter:__rand_int__", local)))
	assert.Equal(t, "3000", strings.TrimSpace(two.run(t, "redis-cli -p %d strlen key:__rand_int__", local)))
	assert.GreaterOrEqual(t, strings.Count(near.output(), "over rdma"), 3*8)

	for _, proxy := range []*job{near, far} {
		proxy.signal("TERM")
		proxy.succeeds()
	}
}
