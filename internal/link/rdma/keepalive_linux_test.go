package rdma

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestProbesShareTheirMoments(t *testing.T) {
	const idle = 15 * time.Second
	moments := map[time.Duration]bool{}
	for now := time.Duration(0); now < idle; now += 7 * time.Millisecond {
		wait := untilSlot(now, idle)
		require.LessOrEqual(t, wait, idle)
		require.Greater(t, wait, idle-idle/probeSlots)
		moments[now+wait] = true
	}
	require.Len(t, moments, probeSlots)

	for _, idle := range []time.Duration{1, 17, math.MaxInt64} {
		require.Positive(t, untilSlot(time.Hour+1, idle))
	}
}
