package compat

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// onFastPaths runs f with the network "tcp" narrowed to each fast transport.
func onFastPaths(t *testing.T, f func(t *testing.T, transport string)) {
	for _, transport := range []string{"shm", "rdma"} {
		t.Run(transport, func(t *testing.T) {
			testenv.Host(t, transport)
			t.Setenv("SDPNET_TRANSPORTS", "tcp,"+transport)
			f(t, transport)
		})
	}
}

func TestNoGoroutineOutlivesTheLastClose(t *testing.T) {
	onFastPaths(t, func(t *testing.T, transport string) {
		testenv.Alone(t, func() {
			for _, use := range []struct {
				network string
				moves   bool
			}{{testnet.Auto, false}, {testnet.Auto, true}, {transport, true}} {
				l, err := testnet.ListenAt(use.network, testnet.AnyPort(t, transport))
				require.NoError(t, err)
				go testnet.ServeEcho(l)
				c := testnet.Dial(t, use.network, l.Addr().String())
				require.NoError(t, testnet.RoundTrip(c, 1, 100))
				if use.moves {
					require.NoError(t, testnet.EchoUntilMoved(c))
				}
				require.NoError(t, c.Close())
				require.NoError(t, l.Close())
				require.NoError(t, findLeaks(), "%+v", use)
			}
		})
	})
}

// findLeaks is goleak with its defaults, which wait less than half a second. An
// emulated machine is given longer.
func findLeaks() (err error) {
	for range testenv.Scale(1, 10) {
		if err = goleak.Find(); err == nil {
			break
		}
	}
	return err
}
