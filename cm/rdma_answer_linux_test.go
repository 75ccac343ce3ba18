package cm

import (
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// hearingAskers have heard withdrawals for a minute, and a question from that address.
func hearingAskers(from netip.Addr) *askers {
	k := &askers{afterPort: new(rdmacm.Listener), hadPortSince: time.Now().Add(-time.Minute)}
	k.asked.put(from, true, claimLife)
	return k
}

var anAsker = netip.MustParseAddr("10.0.0.1")

func TestNoWithdrawalIsForgottenForAnother(t *testing.T) {
	k, made := hearingAskers(anAsker), time.Now().Add(-withdrawAge)
	require.Equal(t, mayGreet, k.judge(netip.AddrPortFrom(anAsker, 65535), made))
	for port := range uint16(2 * maxCached) {
		k.withdrawn.put(netip.AddrPortFrom(anAsker, port), time.Now(), claimLife)
	}
	for port := range uint16(2 * maxCached) {
		require.NotEqual(t, mayGreet, k.judge(netip.AddrPortFrom(anAsker, port), made))
	}
}

func TestEarlierConnectionFromTheSamePortCountsForNothing(t *testing.T) {
	k, dialer := hearingAskers(anAsker), netip.AddrPortFrom(anAsker, 1)
	k.withdrawn.put(dialer, time.Now().Add(-time.Second), claimLife)
	require.Equal(t, hasWithdrawn, k.judge(dialer, time.Now().Add(-2*time.Second)))
	require.Equal(t, mayGreet, k.judge(dialer, time.Now()))
}

func TestAfterPortSpeaksOnlyForItsOwnConnections(t *testing.T) {
	k, dialer := hearingAskers(anAsker), netip.AddrPortFrom(anAsker, 1)
	heard := func() time.Duration {
		var r report
		_, err := binary.Decode(k.report(dialer, dialer), binary.BigEndian, &r)
		require.NoError(t, err)
		return r.Heard
	}
	require.Zero(t, heard())
	k.addDue(dialer, new(greeter))
	require.Positive(t, heard())
}

func TestConnectionThatMayHaveWithdrawnElsewhereIsNotGreeted(t *testing.T) {
	k, dialer := hearingAskers(anAsker), netip.AddrPortFrom(anAsker, 1)
	require.Equal(t, tooOld, k.judge(dialer, k.hadPortSince.Add(-withdrawAge)))
	k.afterPort = nil
	require.Equal(t, notAsked, k.judge(dialer, time.Now()))
}
