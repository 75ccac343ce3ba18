//go:build linux

package fault

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestProbeOfPooledConnections(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		t.Setenv("SDPNET_TRANSPORTS", "tcp,"+fast.transport)
		server := fast.start()
		address := server.do("listen", testnet.Auto, fast.anyPort())
		for i := range testenv.Scale(10, 4) {
			c := testnet.Dial(t, testnet.Auto, address)
			server.do("accept")
			server.do("echo")
			require.Equal(t, fast.transport, sdpnet.TransportOf(c).String())
			if i%2 == 0 {
				require.NoError(t, testnet.EchoUntilMoved(c))
			}
			for range 2 {
				require.NoError(t, testnet.Do(t, func() error { return errors.Join(testnet.Probe(c), testnet.RoundTrip(c, 1, 100)) }))
			}
			server.do("close")
			testnet.AwaitHangUp(t, c)
		}
	})
}
