package rdma_test

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

func TestRDMAUsesTheInlineSizeThatWasGranted(t *testing.T) {
	for _, granted := range []int{0, 32} {
		t.Run(fmt.Sprint(granted), func(t *testing.T) {
			begin(t, func(t *testing.T) { rdma.GrantInline(t, granted) })
			c := echoing(t)
			for _, n := range []int{1, 16, 17, 200} {
				roundTrip(t, c, n)
			}
		})
	}
}

func TestRDMASendsNothingInlineOnACardThatIgnoresTheFlag(t *testing.T) {
	begin(t, rdma.IgnoreInline)
	c := echoing(t)
	for _, n := range []int{1, 200} {
		roundTrip(t, c, n)
	}
}

func TestRDMAAnnouncesOnlyWhatItHasTried(t *testing.T) {
	for name, c := range map[string]struct {
		habit   func(*testing.T)
		revokes bool
	}{
		"all works":          {func(*testing.T) {}, true},
		"no windows":         {rdma.RefuseWindows, false},
		"no send-invalidate": {rdma.RefuseSendInvalidate, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("SDPNET_ZEROCOPY", "read")
			begin(t, needSoftRoCE, c.habit)
			bare, _ := barePair(t, config.Config{ZeroCopy: config.ZeroCopyRead}, own)
			assert.Equal(t, c.revokes, bare.Abilities().Revoke)

			const size = 256 << 10
			w, r := testnet.Pair(t, "rdma")
			var out, in testnet.Stream
			until(t, "a write that is not copied", func() bool {
				reading := testnet.Go(func() error { return in.Receive(r, size, size) })
				require.NoError(t, out.Send(w, size, size))
				require.NoError(t, reading.Wait(t))
				return sdpnet.InfoOf(w).Counters.BytesNotCopied > 0
			})
		})
	}
}

func TestRDMACountsTheQueuesOfCards(t *testing.T) {
	begin(t, needSoftRoCE)
	pinned := map[bool]int64{}
	for _, software := range []bool{true, false} {
		t.Run(fmt.Sprint(software), func(t *testing.T) {
			begin(t, needSoftRoCE, pretend(func(a *verbs.DeviceAttr) { a.Software, a.Vectors = software, 1 }))
			barePair(t, own, own)
			pinned[software] = sdpnet.ReadStats().PinnedBytes
		})
	}
	const slots, completions = 64 * 512, 512 * 64
	assert.GreaterOrEqual(t, pinned[false]-pinned[true], int64(2*slots+completions))
}

func TestRDMAKeepsOffIWARPWhenAsked(t *testing.T) {
	begin(t, pretend(func(a *verbs.DeviceAttr) { a.IWARP = true }))
	_, err := rdmacm.Ask(t.Context(), anyPort(t), anyPort(t), nil)
	assert.ErrorContains(t, err, "iWARP")
	for _, cfg := range []config.Config{{NoIWARP: true}, {Fallback: true}} {
		_, err = rdmacm.Bind(anyPort(t), &cfg)
		assert.ErrorContains(t, err, "iWARP")
		_, err = rdmacm.Listen(anyPort(t), rdmacm.ListenOptions{Config: &cfg})
		assert.ErrorContains(t, err, "iWARP")
	}
}

// A proof covers these, so that it fails through a relay whatever addresses that states.
func TestRDMAEndsNameBothQueuePairs(t *testing.T) {
	begin(t)
	names := map[string]bool{}
	for range 2 {
		dialed, accepted := barePair(t, own, own)
		ours, theirs := rdma.EndpointOf(dialed).Ends()
		seenOurs, seenTheirs := rdma.EndpointOf(accepted).Ends()
		require.Equal(t, [][]byte{ours, theirs}, [][]byte{seenTheirs, seenOurs})
		require.NotEqual(t, make([]byte, 16), ours[:16], "there is no GID")
		names[string(ours)], names[string(theirs)] = true, true
	}
	require.Len(t, names, 4)
}

// On some cards an invented number can be that of another program's queue pair.
func TestRDMAQuestionBearsTheNumberOfItsOwnQueuePair(t *testing.T) {
	begin(t, needSoftRoCE)
	numberOf := func(end []byte) uint32 { return binary.BigEndian.Uint32(end[16:]) }
	before, _ := barePair(t, own, own)
	addr, nextRequest := listenBare(t, anyPort(t))
	asking := testnet.Go(func() error { _, err := rdmacm.Ask(t.Context(), anyPort(t), addr, nil); return err })
	r := nextRequest()
	_, asker := r.Ends()
	after, _ := barePair(t, own, own)
	r.RejectWith([]byte{1})
	require.NoError(t, asking.Wait(t))
	// Soft-RoCE numbers its queue pairs in turn.
	first, _ := rdma.EndpointOf(before).Ends()
	last, _ := rdma.EndpointOf(after).Ends()
	require.Greater(t, numberOf(asker), numberOf(first))
	require.Less(t, numberOf(asker), numberOf(last))
}
