//go:build linux

package fault

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A pacer makes round trips with a pause after each. So its count is a clock that a
// busy machine can only make slower.
type pacer struct {
	*testnet.Call
	trips   atomic.Int64
	stopped atomic.Bool
}

const pace = 10 * time.Millisecond

func startPacer(c net.Conn) *pacer {
	p := new(pacer)
	p.Call = testnet.Go(func() error {
		for ; !p.stopped.Load(); time.Sleep(pace) {
			if err := testnet.RoundTrip(c, uint32(p.trips.Load()), 100); err != nil {
				return err
			}
			p.trips.Add(1)
		}
		return nil
	})
	return p
}

func (p *pacer) failure() error {
	select {
	case <-p.Done():
		return p.Err()
	default:
		return nil
	}
}

func (p *pacer) finish() error {
	p.stopped.Store(true)
	return p.Err()
}

// onMiddleboxes is [onFirewalls] with plain TCP too. Those that have a namespace of
// their own run at once.
func onMiddleboxes(t *testing.T, f func(t *testing.T, fast fastPath)) {
	run := func(t *testing.T, fast fastPath) {
		if fast.network != nil {
			t.Parallel()
		}
		f(t, fast)
	}
	onFirewalls(t, run)
	t.Run("tcp", func(t *testing.T) {
		run(t, fastPath{t: t, transport: "tcp", host: "127.0.0.1", network: testenv.NewNetwork(t)})
	})
}

// echoed returns a client whose connection to an echo server has moved, and has no keepalive.
func (f fastPath) echoed(server remote, address string) (client remote) {
	f.t.Helper()
	client = f.start()
	client.do("dial", testnet.Auto, address)
	server.do("accept")
	server.do("no-keepalive")
	client.do("no-keepalive")
	server.do("echo")
	if f.transport != "tcp" {
		client.do("move-up")
	}
	return client
}

// sysctl changes a setting of the network namespace, until the test ends.
func (f fastPath) sysctl(name string, value any) {
	f.t.Helper()
	path := "/proc/sys/net/" + name
	set := func() { require.NoError(f.t, os.WriteFile(path, fmt.Append(nil, value), 0)) }
	if f.network != nil {
		f.network.Inside(set)
		return
	}
	old, err := os.ReadFile(path)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { require.NoError(f.t, os.WriteFile(path, old, 0)) })
	set()
}

func TestFirewallRemembersABusyStream(t *testing.T) {
	memory := testenv.Scale(3, 6) // seconds
	onMiddleboxes(t, func(t *testing.T, fast fastPath) {
		server := fast.start()
		address := server.do("listen", testnet.Auto, fast.anyPort())
		fast.rule("filter", address, "ct state invalid tcp flags & rst == 0 reject with tcp reset")
		fast.sysctl("netfilter/nf_conntrack_tcp_loose", 0)
		fast.sysctl("netfilter/nf_conntrack_tcp_timeout_established", memory)
		idle := fast.start()
		idle.do("dial", "tcp", address)
		server.do("accept")
		server.do("no-keepalive")
		idle.do("no-keepalive")
		server.do("echo")
		idle.do("round-trip", 1)

		busy := fast.echoed(server, address)
		busy.do("pace")
		time.Sleep(time.Duration(memory+1) * time.Second)
		before := busy.do("fast-bytes")
		if fast.transport != "tcp" {
			testenv.Eventually(t, func() error {
				if busy.do("paced"); busy.do("fast-bytes") == before {
					return fmt.Errorf("the stream has left %s", fast.transport)
				}
				return nil
			})
		}
		busy.do("unpace")
		busy.do("close-write")
		require.Equal(t, "0", busy.do("drain"))

		_, err := idle.try("round-trip", 1)
		require.ErrorContains(t, err, "reset", "the firewall forgets nothing")
	})
}

func TestNewRuleStopsABusyStream(t *testing.T) {
	const allowed = int(3 * time.Second / pace)
	onMiddleboxes(t, func(t *testing.T, fast fastPath) {
		for _, verdict := range []string{"drop", "reject with tcp reset"} {
			server := fast.start()
			address := server.do("listen", testnet.Auto, fast.anyPort())
			client := fast.echoed(server, address)
			client.do("pace")
			fast.rule("filter", address, verdict)

			count := func() (int, error) {
				text, err := client.try("paced")
				return number(cmp.Or(text, "0")), err
			}
			first, err := count()
			last := first
			testenv.Eventually(t, func() error {
				time.Sleep(testenv.Scale(500*time.Millisecond, 2*time.Second))
				before := last
				last, err = count()
				require.LessOrEqual(t, last-first, allowed, "round trips since the rule to %s", verdict)
				if err == nil && (last != before || verdict != "drop") {
					return fmt.Errorf("the stream outlives the rule to %s", verdict)
				}
				return nil
			})
			if verdict == "drop" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, "reset")
			}
		}
	})
}
