package stream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

func TestOverloadPutsOffTheLinkButNotForEver(t *testing.T) {
	overloaded = func() bool { return true }
	t.Cleanup(func() { overloaded = host.Overloaded })
	r := newRig(t, "local", func(r *rig) { r.settings.Moves = config.MoveWhenLively })
	for range maxDeferrals * livelyCalls / 2 {
		for _, s := range r.ends {
			s.mu.Lock()
			require.Nil(t, s.pairing.cancel)
			s.pairing.born = time.Now().Add(time.Hour) // so that a pause of the test is no age
			s.mu.Unlock()
		}
		require.NoError(t, r.exchange())
	}
	r.moveUp(t)
}
