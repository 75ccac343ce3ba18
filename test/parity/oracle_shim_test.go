//go:build linux && shimmed

package parity

import (
	"net"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/libc"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// TestOracleThroughShim is run by test/sdprun, with the shim preloaded. The reference makes
// the same calls, but has a hop limit of its own, which keeps it on TCP.
func TestOracleThroughShim(t *testing.T) {
	l, err := libc.Listen()
	require.NoError(t, err)
	defer l.Close()
	dial := func(plain bool) func() (net.Conn, error) {
		return func() (net.Conn, error) { return libc.Dial(l.Addr(), plain) }
	}
	// The engine answers only while it has a connection.
	kept, err := dial(false)()
	require.NoError(t, err)
	defer kept.Close()
	_, err = kept.Write([]byte{1})
	require.NoError(t, err)
	testnet.Accept(t, l)
	onLinks := func() (bytes uint64) {
		listed, err := status.Ask(t.Context(), status.Query{Process: strconv.Itoa(os.Getpid()), OnlyStats: true})
		require.NoError(t, err)
		for _, p := range listed {
			bytes += p.Bytes.SHM
		}
		return bytes
	}

	first, replay := testenv.Seed(t)
	scripts, moved := 100, 0
	if testenv.Long() {
		scripts *= 20
	}
	for seed := first; seed < first+uint64(scripts) && (seed == first || !replay); seed++ {
		script, before := compose(seed, false), onLinks()
		want := perform(t, seed, script, l, dial(true), nil)
		perform(t, seed, script, l, dial(false), want)
		if onLinks() > before {
			moved++
		}
	}
	t.Logf("%d of %d scripts used the link, for %d bytes", moved, scripts, onLinks())
	require.True(t, replay || moved > scripts/5)
}
