package cm

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// callsUntilDue returns after how many small calls a new connection to s tries for a link,
// or zero if it ends first.
func callsUntilDue(s *server, length int) (calls int, cold bool) {
	defer s.ended(int64(length) * callWork)
	for calls = 1; calls <= length; calls++ {
		if due, cold := s.due(int64(calls)*callWork, callWork, 0); due {
			return calls, cold
		}
	}
	return 0, false
}

func TestConnectionsPayForATrunkTogether(t *testing.T) {
	const gainfulCalls, coldCalls = gainfulWork / callWork, coldWork / callWork
	s := new(server)
	for range 1000 {
		calls, _ := callsUntilDue(s, gainfulCalls-1)
		require.Zero(t, calls, "one that is too short for any link asks for a trunk")
	}
	calls, cold := callsUntilDue(new(server), 10*coldCalls)
	require.Equal(t, gainfulCalls+coldCalls-1, calls)
	require.True(t, cold)

	connections := 0
	for cold = false; !cold; connections++ {
		_, cold = callsUntilDue(s, 2*gainfulCalls-1)
	}
	require.Equal(t, coldCalls/gainfulCalls, connections)
	calls, _ = callsUntilDue(s, 2*gainfulCalls-1)
	require.Equal(t, gainfulCalls, calls, "the next one is not waiting by the acceptor's first knock")
}

func TestLinkOnATrunkComesAtOnceOnlyAfterARunOfLongConnections(t *testing.T) {
	const warmCalls = warmWork / callWork
	s := new(server)
	s.trunks = []*trunk{{Dialer: new(shm.Dialer)}}
	for range 2 {
		for range longRun {
			calls, cold := callsUntilDue(s, 2*warmCalls)
			require.EqualValues(t, warmCalls, calls)
			require.False(t, cold)
		}
		calls, _ := callsUntilDue(s, 3)
		require.Equal(t, 2, calls)
	}
}

func TestUploadOfAMegabyteIsTooShortForALink(t *testing.T) {
	var p pace
	for range 50 {
		p.add(20_000, time.Time{})
	}
	require.Less(t, p.work, int64(gainfulWork))
}

func TestSlowConnectionGetsALinkOnlyIfThatIsCheap(t *testing.T) {
	secondsUntilLively := func(calls, size int) int {
		p := pace{since: time.Unix(0, 0)}
		for second := 1; second <= 100; second++ {
			for range calls {
				p.add(size, time.Unix(int64(second), 0))
			}
			if p.paysForAnyMove() {
				return second
			}
		}
		return 0
	}
	require.Equal(t, 1, secondsUntilLively(4, 16<<10))
	require.Zero(t, secondsUntilLively(2, 0), "a heartbeat")
	openLinks.Add(fewLinks)
	defer openLinks.Add(-fewLinks)
	require.Zero(t, secondsUntilLively(4, 16<<10))
	require.EqualValues(t, warmWork/callWork/4, secondsUntilLively(4, 0))
}

func TestFlappingLinkIsLeftAloneForLonger(t *testing.T) {
	var hold time.Duration
	for _, want := range []time.Duration{2, 4, 8, 16, 32, 64, 128, 256, 300, 300} {
		hold = nextHold(hold, steadyAge-1)
		require.Equal(t, want*time.Second, hold)
	}
	require.Equal(t, firstHold, nextHold(hold, steadyAge))
}
