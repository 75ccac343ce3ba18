package cm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// hearingAskers have heard withdrawals for a minute, and a question from that address.
func hearingAskers(from netip.Addr) *askers {
	k := &askers{afterPort: new(rdmacm.Listener), floor: time.Now().Add(-time.Minute)}
	k.asked.put(from, true, claimLife)
	return k
}

var anAsker = netip.MustParseAddr("10.0.0.1")

func TestNoWithdrawalIsForgottenForAnother(t *testing.T) {
	k, made := hearingAskers(anAsker), time.Now().Add(-withdrawAge)
	require.Equal(t, mayGreet, k.judge(netip.AddrPortFrom(anAsker, 65535), made))
	for port := range uint16(2 * maxCached) {
		k.withdraw(netip.AddrPortFrom(anAsker, port))
	}
	for port := range uint16(2 * maxCached) {
		require.NotEqual(t, mayGreet, k.judge(netip.AddrPortFrom(anAsker, port), made))
	}
}

func TestConnectionThatMayHaveWithdrawnElsewhereIsNotGreeted(t *testing.T) {
	k, dialer := hearingAskers(anAsker), netip.AddrPortFrom(anAsker, 1)
	require.Equal(t, tooOld, k.judge(dialer, k.floor.Add(-withdrawAge)))
	k.afterPort = nil
	require.Equal(t, notAsked, k.judge(dialer, time.Now()))
}
