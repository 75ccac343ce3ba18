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

// Pairing must use up nothing that the program could have had on TCP.

func TestConnectionsThatWaitForTheirPeerLeaveDescriptors(t *testing.T) {
	t.Parallel()
	const size = 800
	limited := testenv.Spec{Env: []string{eager}}
	t.Run("dialer", func(t *testing.T) {
		client := startAs(t, limited)
		client.do("limit", "descriptors", 1024)
		client.do("hold-quietly", testnet.Auto, start(t).do("listen", testnet.Auto, "127.0.0.1:0"), size)
		require.Less(t, len(client.Entries("fd")), size+80)
	})
	t.Run("acceptor", func(t *testing.T) {
		server, client := startAs(t, limited), start(t)
		server.do("limit", "descriptors", 1024)
		client.do("hold", testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"), size)
		require.Less(t, len(server.Entries("fd")), size+80)
	})
	t.Run("directory", func(t *testing.T) {
		n := newNode(t, sharedDirectory(t))
		client := n.pod(1, 2).start(stranger, eager)
		client.do("limit", "descriptors", 1024)
		client.do("hold-quietly", testnet.Auto, n.pod(1, 3).start(stranger).do("listen", testnet.Auto, "10.88.1.3:0"), size)
		require.Less(t, len(client.Entries("fd")), size+80)
	})
}

// Links for all of them would take several times the memory that TCP does.
func TestCrowdOfSlowConnectionsGetsFewLinks(t *testing.T) {
	t.Parallel()
	const size = 600
	client := start(t)
	client.do("hold", testnet.Auto, start(t).serve(testnet.Auto, "127.0.0.1:0"), size)
	for range 3 {
		time.Sleep(1100 * time.Millisecond)
		client.do("chat", 16<<10)
	}
	moved := number(client.do("moved"))
	require.Positive(t, moved)
	require.Less(t, moved, size*3/4)
}

func TestProcessThatLocksAllItsMemoryLocksNoSegment(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t, "lock memory")
	server := start(t)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	server.do("lock-future-memory")
	const clients = 3
	for range clients {
		client := start(t)
		client.do("dial", testnet.Auto, address)
		client.do("move-up")
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", server.PID()))
	require.NoError(t, err)
	require.Less(t, int(statusField(status, "RssShmem")), clients*1024, "KiB")
}

func TestFilterThatKillsForMemfdKillsNoClient(t *testing.T) {
	t.Parallel()
	address := start(t).serve(testnet.Auto, "127.0.0.1:0")
	for call, want := range map[string]string{"memfd": "tcp because .*seccomp", "ptrace": "^shm$"} {
		client := start(t)
		client.do("forbid", call)
		client.do("dial", testnet.Auto, address)
		require.Regexp(t, want, client.do("decide"))
		require.Empty(t, client.Stderr())
	}
}
