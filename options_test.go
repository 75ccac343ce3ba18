package sdpnet

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHandshakeTimeoutSetting(t *testing.T) {
	for _, c := range []struct {
		variable     string
		option, want time.Duration
	}{
		{"", 0, 300 * time.Millisecond},
		{"2s", 0, 2 * time.Second},
		{"2s", -1, 2 * time.Second},
		{"2s", time.Minute, time.Minute},
	} {
		t.Setenv("SDPNET_HANDSHAKE_TIMEOUT", c.variable)
		s, err := (&Options{HandshakeTimeout: c.option}).resolve(0)
		require.NoError(t, err)
		require.Equal(t, c.want, s.HandshakeTimeout, "%+v", c)
	}
	for _, bad := range []string{"2", "soon", "0", "-1s"} {
		t.Setenv("SDPNET_HANDSHAKE_TIMEOUT", bad)
		_, err := Listen("tcp", "127.0.0.1:0")
		require.ErrorContains(t, err, "SDPNET_HANDSHAKE_TIMEOUT", bad)
	}
}
