//go:build linux

package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// Each connection makes another, until the descriptors run out as they do on TCP.
func TestProxyPointedAtItselfIsBounded(t *testing.T) {
	const address, descriptors = "127.0.0.1:9000", 1024
	proxy := sdpcat(t, "proxy", "-v", address, address)
	var client net.Conn
	testenv.NewNetwork(t).Inside(func() {
		proxy.listening()
		require.NoError(t, unix.Prlimit(proxy.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: descriptors, Max: descriptors}, nil))
		client = dialOn(t, "tcp", address)
	})
	go func() { _, _ = client.Write(make([]byte, 1<<20)) }() // enough for streams to move
	await(t, &proxy.stderr, "too many open files")

	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", proxy.Process.Pid))
	require.NoError(t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib int
	_, err = fmt.Sscan(peak, &kib)
	require.NoError(t, err)
	t.Logf("the proxy's memory peaked at %d KiB", kib)
	if !testenv.Race { // the detector's own memory would swamp ours
		require.Less(t, kib, 512<<10)
	}
}
