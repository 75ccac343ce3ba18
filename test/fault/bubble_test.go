//go:build linux

package fault

import (
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// What the library starts on first use must not belong to a bubble, and a bubble
// must not be left waiting for what belongs outside.
func TestSynctestBubble(t *testing.T) {
	onFastPaths(t, func(t *testing.T, fast fastPath) {
		session := func(t *testing.T, inBubble bool) {
			l, err := sdpnet.Listen("tcp", fast.anyPort())
			require.NoError(t, err)
			c, err := sdpnet.Dial("tcp", l.Addr().String())
			require.NoError(t, err)
			accepted, err := l.Accept()
			require.NoError(t, err)
			go testnet.Echo(accepted)
			require.NoError(t, testnet.RoundTrip(c, 1, 300_000))
			if !inBubble {
				require.NoError(t, testnet.EchoUntilMoved(c))
			}
			require.NoError(t, c.Close())
			require.NoError(t, l.Close())
		}
		for _, order := range []string{"inside,outside,inside", "outside,inside,outside"} {
			t.Run(order, func(t *testing.T) {
				t.Setenv("SDPNET_TRANSPORTS", "tcp,"+fast.transport)
				testenv.Alone(t, func() {
					for place := range strings.SplitSeq(order, ",") {
						if place == "inside" {
							synctest.Test(t, func(t *testing.T) { session(t, true) })
						} else {
							session(t, false)
						}
					}
				})
			})
		}
	})
}
