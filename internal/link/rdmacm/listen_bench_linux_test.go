package rdmacm_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// On a host with no adapter, this is what RDMA adds to a process's only "tcp" listener.
func BenchmarkListenForAnyAdapter(b *testing.B) {
	options := rdmacm.ListenOptions{Config: new(config.Config), AwaitAdapter: true, Handle: (*rdmacm.Request).Close}
	for b.Loop() {
		l, err := rdmacm.Listen(netip.MustParseAddrPort("[::]:0"), options)
		require.NoError(b, err)
		require.NoError(b, l.Close())
	}
}
