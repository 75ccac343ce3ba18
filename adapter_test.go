package sdpnet_test

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestRDMAAdapters(t *testing.T) {
	addr := netip.MustParseAddr(testenv.Host(t, "rdma"))
	a, err := sdpnet.AdapterFor(addr)
	require.NoError(t, err)
	assert.Contains(t, a.Addrs, addr)
	assert.DirExists(t, "/sys/class/infiniband/"+a.Name+"/ports")
	assert.Positive(t, min(a.Limits.QueuePairs, a.Limits.QueueDepth, a.Limits.CompletionEntries, a.Limits.Regions, a.Ports[0].MTU))

	all, err := sdpnet.Adapters()
	require.NoError(t, err)
	assert.Contains(t, all, a)

	for _, other := range append(a.Addrs, netip.AddrFrom16(addr.As16())) {
		same, err := sdpnet.AdapterFor(other)
		require.NoError(t, err, other)
		assert.Equal(t, a.Name, same.Name, other)
	}
	_, err = sdpnet.AdapterFor(netip.MustParseAddr("127.0.0.1"))
	assert.ErrorIs(t, err, syscall.ENODEV)

	// A neighbour's address leads to it too. Nothing is sent there.
	neighbour := addr.As4()
	neighbour[3] ^= 3
	same, err := sdpnet.AdapterFor(netip.AddrFrom4(neighbour))
	require.NoError(t, err)
	assert.Equal(t, a.Name, same.Name)
}
