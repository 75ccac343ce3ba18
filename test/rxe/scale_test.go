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
	rdma, tcp              int
	dialerKiB, listenerKiB int
	why                    string // the first connection on TCP was
}

// runCrowd also checks that both ends unpin everything, and get RDMA afterwards.
func runCrowd(t *testing.T, listener, dialer string, count, bulk int) (c crowd) {
	one, two := guests(t)
	server, port := one.serve(t, listener+" peer echo -q", "")
	client := two.start(t, "exec %s peer many %s -n %d -bulk %d %s:%s", dialer, patient, count, bulk, one.addr, port)
	for range count / progressEvery {
		client.expect("opened")
	}
	_, err := fmt.Sscan(client.expect("counts"), &c.rdma, &c.tcp, &c.dialerKiB)
	require.NoError(t, err)
	c.why = client.expect("why")
	require.NoError(t, pair.await("the listener to unpin its memory", func() bool {
		var now int
		server.signal("USR1")
		_, err := fmt.Sscan(server.expect("pinned"), &c.listenerKiB, &now)
		require.NoError(t, err)
		return now == 0
	}))
	client.signal("USR1")
	assert.Equal(t, "rdma", client.expect("again"))
	t.Logf("%+v", c)
	return c
}

// The first connections grow their buffers until that budget is spent.
func TestThousandConnections(t *testing.T) {
	for _, env := range []string{"SDPNET_SRQ=0", "SDPNET_SRQ=1"} {
		t.Run(env, func(t *testing.T) {
			c := runCrowd(t, "env "+env, "env "+env, 1000, 60)
			assert.Equal(t, 1000, c.rdma)
			for _, kib := range []int{c.dialerKiB, c.listenerKiB} {
				assert.Positive(t, kib)
				assert.LessOrEqual(t, kib, 64<<10)
			}
		})
	}
}

func TestMemlockLimit(t *testing.T) {
	for name, c := range map[string]struct{ listener, dialer, why string }{
		"dialer":   {dialer: asNobody, why: "memlock limit of 8192 KiB.*ulimit -l"},
		"listener": {listener: asNobody, why: "listener has no memory.*ulimit -l"},
	} {
		t.Run(name, func(t *testing.T) {
			got := runCrowd(t, c.listener, c.dialer, 320, 8)
			assert.GreaterOrEqual(t, got.rdma, 100)
			assert.Positive(t, got.tcp)
			assert.Equal(t, 320, got.rdma+got.tcp)
			assert.Regexp(t, c.why, got.why)
		})
	}
}

func TestNoMemlockAtAll(t *testing.T) {
	one, two := guests(t)
	_, port := one.serve(t, "peer echo", "")
	const limited = asNobody + " prlimit --memlock=65536"
	assert.Regexp(t, "connected tcp.*memlock limit of 64 KiB", two.run(t, "%s peer dial %s %s:%s", limited, patient, one.addr, port))
	strict := two.start(t, "%s peer dial -net rdma %s:%s", limited, one.addr, port)
	assert.Equal(t, 1, strict.wait())
	assert.Contains(t, strict.output(), "ulimit -l")
}
