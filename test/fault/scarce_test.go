//go:build linux

package fault

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// The connections outnumber the ports, which TCP shares between destinations.
// The long form has the widest range that Linux allows.
func TestConnectionsTakePortsAsTCPDoes(t *testing.T) {
	t.Parallel()
	first, last, each := 1024, 2047, 270
	if testenv.Long() {
		last, each = 65535, 17_000
	}
	fast := fastPath{t: t, transport: "shm", host: "127.0.0.1", network: testenv.NewNetwork(t)}
	fast.network.Inside(func() {
		require.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", fmt.Append(nil, first, last), 0))
	})
	for range 4 {
		_, address := fast.serve()
		client := fast.start()
		fast.movesUp(client, address)
		client.hold(testnet.Auto, address, each)
		var low, high int
		_, err := fmt.Sscan(client.do("ports"), &low, &high)
		require.NoError(t, err)
		require.True(t, first <= low && high <= last, "the ports are %d to %d", low, high)
	}
	other := fast.start()
	for range 20 {
		other.do("listen", "tcp", fast.anyPort())
	}
}

// hold has r open n connections to an echo server and keep them.
func (r remote) hold(network, address string, n int) {
	r.t.Helper()
	for ; n > 0; n -= 1000 {
		r.do("hold", network, address, min(n, 1000))
	}
}

// Each limit leaves room for the clients on TCP, but not for a link to each.
func TestServerUnderALimitOutlivesItsClients(t *testing.T) {
	t.Parallel()
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		clients := make([]remote, testenv.Scale(40, 3))
		for i := range clients {
			clients[i] = fast.startAs(testenv.Spec{Env: []string{eager}})
		}
		limits := []struct {
			limit string
			value int
		}{
			{"locked-memory", 64 << 10},
			{"address-space", 1 << 30},
			{"data", 1 << 30},
			{"descriptors", len(clients) + 32},
		}
		for _, c := range testenv.Scale(limits, limits[:1]) { // the few clients of a guest reach no other
			t.Log("the limit is on", c.limit)
			// The C library would otherwise reserve 64 MiB for each thread.
			server := fast.startAs(testenv.Spec{UID: stranger, Env: []string{eager, "MALLOC_ARENA_MAX=1"}})
			server.do("limit", c.limit, c.value)
			address := server.serve(testnet.Auto, fast.anyPort())
			for _, client := range clients {
				client.do("hold", testnet.Auto, address, 1)
				client.do("carry", 200_000)
			}
			if c.limit != "descriptors" { // direct dialers may be refused, but do no harm
				for _, client := range clients {
					_, _ = client.try("dial", fast.transport, address)
				}
			}
			server.do("map", 256<<20)
			for _, client := range clients {
				client.do("carry", 200_000)
				client.do("drop")
			}
			require.Equal(t, "", server.Stderr())
			server.Release()
		}
	})
}

// With no descriptors allowed, ppoll fails. That is no end of the stream.
func TestCopyWithNoDescriptorsAllowed(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		for _, network := range []string{testnet.Auto, fast.transport} {
			reader, writer := fast.start(), fast.start()
			writer.do("dial", network, reader.do("listen", network, fast.anyPort()))
			reader.do("accept")
			sent := 0
			testenv.Eventually(t, func() error {
				writer.do("send", 1000)
				reader.do("receive", 1000)
				if sent += 1000; writer.do("sending") != fast.transport {
					return fmt.Errorf("the stream has not moved after %d bytes", sent)
				}
				return nil
			})
			reader.do("limit", "descriptors", 0)
			writer.do("limit", "descriptors", 0)
			reader.Send("copy")
			for range 8 {
				writer.do("send", 128<<10)
				time.Sleep(5 * time.Millisecond) // the reader goes to sleep
			}
			writer.do("close")
			copied, err := reader.answer()
			require.NoError(t, err)
			require.Equal(t, 1<<20, number(copied))
		}
	})
}
