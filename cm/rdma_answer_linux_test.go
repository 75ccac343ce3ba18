package cm

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNoWithdrawalIsForgottenForAnother(t *testing.T) {
	var k askers
	from := netip.MustParseAddr("10.0.0.1")
	k.asked.put(from, true, claimLife)
	var promised []netip.AddrPort
	for port := range uint16(2 * maxCached) {
		if dialer := netip.AddrPortFrom(from, port); k.withdraw(dialer) == noneWillGo {
			promised = append(promised, dialer)
		}
	}
	require.Len(t, promised, maxCached)
	for _, dialer := range promised {
		require.Equal(t, hasWithdrawn, k.judge(dialer))
	}
}
