//go:build linux

package rxe

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// crowd is what came of the role many. Memory is the kernel's VmPin at its peak.
type crowd struct {
	chosen, up             int // connections that were to be on RDMA, and that came to be
	dialerKiB, listenerKiB int
	said                   string // by both ends
}

// runCrowd also checks that both ends unpin everything, and get RDMA afterwards.
func runCrowd(t *testing.T, listener, dialer, flags string, count int) (c crowd) {
	one, two := guests(t)
	server, port := one.serve(t, listener+" peer echo -q", "")
	client := two.start(t, "exec %s peer many %s -n %d %s %s:%s", dialer, patient, count, flags, one.addr, port)
	for range count / progressEvery {
		client.expect("opened")
	}
	t.Log("emulated times to dial at once, and until all that can are on RDMA:", client.expect("times"))
	_, err := fmt.Sscan(client.expect("counts"), &c.chosen, &c.up, &c.dialerKiB)
	require.NoError(t, err)
	require.NoError(t, pair.await("the listener to unpin its memory", func() bool {
		var now int
		server.signal("USR1")
		_, err := fmt.Sscan(server.expect("VmPin"), &c.listenerKiB, &now)
		require.NoError(t, err)
		return now == 0
	}))
	client.signal("USR1")
	assert.Equal(t, "rdma <nil>", client.expect("again"))
	t.Logf("%+v", c)
	c.said = client.output() + server.output()
	return c
}

// The first connections grow their buffers until that budget is spent.
func TestThousandConnections(t *testing.T) {
	for _, env := range []string{"SDPNET_SRQ=0", "SDPNET_SRQ=1"} {
		t.Run(env, func(t *testing.T) {
			c := runCrowd(t, "env "+env, "env "+env, "-net rdma -bulk 60 -want 1000", 1000)
			assert.Equal(t, 1000, c.up)
			for _, kib := range []int{c.dialerKiB, c.listenerKiB} {
				assert.Positive(t, kib)
				assert.LessOrEqual(t, kib, 64<<10)
			}
		})
	}
}

func TestManyDialsAtOnce(t *testing.T) {
	c := runCrowd(t, "", "", "-want 300", 300)
	assert.Equal(t, [2]int{300, 300}, [2]int{c.chosen, c.up})
}

// Past the limit, streams stay on TCP.
func TestMemlockLimit(t *testing.T) {
	const limited = asNobody + " prlimit --memlock=2097152"
	for name, c := range map[string]struct{ listener, dialer string }{"dialer": {dialer: limited}, "listener": {listener: limited}} {
		t.Run(name, func(t *testing.T) {
			got := runCrowd(t, c.listener, c.dialer, "-bulk 2 -want 40", 100)
			assert.Less(t, got.up, 100)
			assert.Regexp(t, "memlock limit of 2048 KiB.*ulimit -l", got.said)
		})
	}
}

func TestNoMemlockAtAll(t *testing.T) {
	one, two := guests(t)
	_, port := one.serve(t, "peer echo", "")
	const limited = asNobody + " prlimit --memlock=65536"
	f := startFlow(t, two, limited, one.addr, port)
	f.expect("memlock limit of 64 KiB")
	assert.Zero(t, f.finish())
	strict := two.start(t, "%s peer dial -net rdma %s:%s", limited, one.addr, port)
	assert.Equal(t, 1, strict.wait())
	assert.Contains(t, strict.output(), "ulimit -l")
}
