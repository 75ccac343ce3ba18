//go:build linux

package release

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// A greeting of one release must never reach the other's program.
func TestThroughADirectory(t *testing.T) {
	here, there := testenv.NewNetwork(t), testenv.NewNetwork(t)
	here.Run("ip -batch -", "link add name eth0 up type veth peer eth0 netns %s\naddress add 10.88.0.2/24 dev eth0", there.Path())
	there.Run("ip -batch -", "link set eth0 up\naddress add 10.88.0.3/24 dev eth0")
	eachPair(t, []string{"tcp"}, []string{"tcp"}, func(t *testing.T, client, server end) {
		env := []string{"SDPNET_RENDEZVOUS=" + t.TempDir(), "SDPNET_TEST_MOVE=eager"}
		client.version.path(t) // which builds the programs, outside the namespaces
		var dialer, listener *run
		there.Inside(func() { listener = server.with(env...).start(t, 1, 2, "-l", "10.88.0.3:0") })
		address := listener.await(t, `listening on (\S+)\n`)
		here.Inside(func() { dialer = client.with(env...).start(t, 2, 1, address) })
		for _, r := range []*run{dialer, listener} {
			require.NoError(t, r.Wait(t))
			require.EqualValues(t, size(), r.received.Offset)
		}
	})
}
