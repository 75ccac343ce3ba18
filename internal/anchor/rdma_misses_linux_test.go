package anchor

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
)

const usualPatience = 300 * time.Millisecond

var (
	missedPeer = netip.MustParseAddrPort("192.0.2.7:80")
	errSilent  = &config.Unavailable{Cause: "silent", Err: syscall.ETIMEDOUT}
)

func TestSilentPeerIsTriedEverMoreRarely(t *testing.T) {
	var c missCache
	now := time.Now()
	for _, seconds := range []time.Duration{5, 10, 20, 40, 80, 160, 300, 300} {
		for range 3 { // dials that waited together
			c.record(missedPeer, errSilent, usualPatience, now)
		}
		now = now.Add(seconds * time.Second)
		require.ErrorIs(t, c.recall(missedPeer, usualPatience, now.Add(-1)), syscall.ETIMEDOUT)
		require.NoError(t, c.recall(missedPeer, usualPatience, now))
	}
	c.record(missedPeer, errSilent, usualPatience, now)
	c.record(missedPeer, nil, usualPatience, now)
	require.NoError(t, c.recall(missedPeer, usualPatience, now))
}

func TestHastyDialSpeaksOnlyForItsLike(t *testing.T) {
	var c missCache
	now := time.Now()
	c.record(missedPeer, errSilent, time.Millisecond, now)
	require.Error(t, c.recall(missedPeer, time.Millisecond, now))
	require.NoError(t, c.recall(missedPeer, usualPatience, now))
	c.record(missedPeer, errSilent, usualPatience, now)
	c.record(missedPeer, errSilent, time.Millisecond, now)
	require.Error(t, c.recall(missedPeer, usualPatience, now))
}

func TestRefusalsAreBelievedBriefly(t *testing.T) {
	var c missCache
	now := time.Now()
	for range refusalsPerSecond {
		require.NoError(t, c.recall(missedPeer, usualPatience, now))
		c.record(missedPeer, &config.Unavailable{Err: syscall.ECONNREFUSED}, usualPatience, now)
	}
	require.ErrorIs(t, c.recall(missedPeer, usualPatience, now), syscall.ECONNREFUSED)
	require.NoError(t, c.recall(missedPeer, usualPatience, now.Add(time.Second)))
}

func TestOwnFailuresAreNotRemembered(t *testing.T) {
	var c missCache
	c.record(missedPeer, &config.Unavailable{Err: syscall.ENOMEM}, usualPatience, time.Now())
	require.NoError(t, c.recall(missedPeer, usualPatience, time.Now()))
}

func TestMissesAreBounded(t *testing.T) {
	var c missCache
	for port := range uint16(3 * maxListeners) {
		c.record(netip.AddrPortFrom(missedPeer.Addr(), port), errSilent, usualPatience, time.Now())
		require.LessOrEqual(t, len(c.misses), maxListeners)
	}
}
