package poller

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// mailbox is a Source with a channel for its doorbell.
type mailbox struct {
	pending, sleeping, inside atomic.Bool
	overlaps, polls           atomic.Int64
	bell, served              chan struct{}
}

func (m *mailbox) post() {
	m.pending.Store(true)
	if m.sleeping.Swap(false) {
		select {
		case m.bell <- struct{}{}:
		default:
		}
	}
}

func (m *mailbox) enter() func() {
	if m.inside.Swap(true) {
		m.overlaps.Add(1)
	}
	return func() { m.inside.Store(false) }
}

func (m *mailbox) Poll() bool {
	defer m.enter()()
	m.polls.Add(1)
	m.sleeping.Store(false)
	if !m.pending.Swap(false) {
		return false
	}
	m.served <- struct{}{}
	return true
}

func (m *mailbox) Sleep() bool {
	defer m.enter()()
	m.sleeping.Store(true)
	return !m.pending.Load()
}

func TestNoEventIsLostAndThePollerStops(t *testing.T) {
	var posters sync.WaitGroup
	for i := range 4 {
		m := &mailbox{bell: make(chan struct{}, 1), served: make(chan struct{}, 1)}
		m.sleeping.Store(true)
		e := NewEntry(m)
		go func() {
			for range m.bell {
				e.Rung()
			}
		}()
		defer func() {
			e.Close()
			polls := m.polls.Load()
			e.Rung()
			require.Equal(t, polls, m.polls.Load(), "polled after Close")
			require.Zero(t, m.overlaps.Load())
			close(m.bell)
		}()
		posters.Go(func() {
			for n := range 3000 {
				if n%(5+20*i) == 0 {
					time.Sleep(pollStake) // around the moment when the poller lets go
				}
				m.post()
				if n%2 == 0 {
					e.Expect()
				}
				select {
				case <-m.served:
				case <-time.After(testenv.Patience()):
					t.Error("an event was lost")
					return
				}
			}
		})
	}
	posters.Wait()
	testenv.Eventually(t, func() error {
		if runningPollers.Load() > 0 {
			return errors.New("the poller is still running")
		}
		return nil
	})
}

func setProcs(t *testing.T, n int) {
	old := runtime.GOMAXPROCS(n)
	refreshProcs()
	t.Cleanup(func() {
		runtime.GOMAXPROCS(old)
		refreshProcs()
	})
}

func never() bool { return false }

func TestSpinsThatMissEndAndBecomeRare(t *testing.T) {
	setProcs(t, 2)
	var s Spinner
	defer s.End()
	spins := 0
	for range 5000 {
		if s.Begin() {
			spins++
			require.False(t, s.Spin(never))
		}
	}
	require.NotZero(t, spins)
	require.Less(t, spins, 50)
	require.False(t, seats[0].taken.Load())
}

func TestOneWaitIsBounded(t *testing.T) {
	spinsWith := func(processors int, balance time.Duration) (spins int) {
		setProcs(t, processors)
		s := Spinner{account: account{balance: balance}}
		defer s.End()
		for again := true; again; again = s.Again() {
			require.True(t, s.Begin())
			require.False(t, s.Spin(never))
			spins++
		}
		return spins
	}
	require.Equal(t, 1, spinsWith(2, 0))
	require.LessOrEqual(t, spinsWith(2, maxBalance), 1+int(maxBalance/8/spinStake))
	require.Equal(t, 1, spinsWith(1, maxBalance))
}

// awakeTime plays waits that each last gap, and returns the time awake for each.
func awakeTime(a *account, gap time.Duration) time.Duration {
	const waits = 100_000
	var total time.Duration
	for range waits {
		if !a.open(spinStake) {
			continue
		}
		saved, spent := sleepCost, gap
		if limit := a.limit(spinStake); gap > limit {
			saved, spent = 0, limit
		}
		a.book(saved, spent)
		total += spent
	}
	return total / waits
}

func TestStayingAwakeMustPay(t *testing.T) {
	var a account
	for _, gap := range []time.Duration{sleepCost / 2, 2 * sleepCost, sleepCost - 1000, time.Second, 1000} {
		if awake := awakeTime(&a, gap); gap < sleepCost {
			require.InEpsilon(t, gap, awake, 0.01, "waits of %v should all stay awake", gap)
		} else {
			require.Less(t, awake, sleepCost/8, "waits of %v should hardly ever stay awake", gap)
		}
	}
}

func TestOnlyRepeatedOverdraftsBringLongPauses(t *testing.T) {
	var a account
	var pauses []int32
	for range 6 {
		for !a.open(spinStake) {
		}
		a.book(0, 3*time.Millisecond)
		pauses = append(pauses, a.pause)
	}
	require.Equal(t, []int32{46, 187, 751, 3007, maxPause, maxPause}, pauses)
}

// With as many busy links as seats, each finds a seat of its own and keeps it, so
// that no spin writes a word which another link uses.
func TestLinksSettleOnSeatsOfTheirOwn(t *testing.T) {
	setProcs(t, 64)
	runningPollers.Add(1)
	defer runningPollers.Add(-1)
	links := make([]Spinner, 16)
	round := func() (spun int) {
		for i := range links {
			if links[i].Begin() {
				links[i].Spin(func() bool { return true })
				links[i].account = account{}
				spun++
			}
		}
		return spun
	}
	round()
	for i := range links {
		links[i].place = 0
	}
	for i := range seats {
		seats[i].claimant.Store(math.MaxUint32) // left by links that have gone quiet
	}
	for range 1000 {
		round()
	}
	places := map[uint32]bool{}
	for i := range links {
		places[links[i].place] = true
	}
	require.Len(t, places, len(links))
	require.Equal(t, len(links), round())
	for i := range seats {
		seats[i].claimant.Store(0)
	}
}

func TestPollersGrowWithTheProcessors(t *testing.T) {
	for processors, want := range map[int]int{1: 1, 4: 1, 16: 4, 128: MaxCount} {
		setProcs(t, processors)
		used := map[*poller]bool{}
		for range MaxCount {
			e := NewEntry(&mailbox{})
			used[e.poller] = true
			e.Close()
		}
		require.Len(t, used, want)
	}
}

func TestNothingStaysAwakeInABubble(t *testing.T) {
	require.False(t, InBubble())
	synctest.Test(t, func(t *testing.T) {
		var s Spinner
		defer s.End()
		require.True(t, s.Begin())
		require.False(t, s.Spin(never))

		e := NewEntry(&mailbox{})
		defer e.Close()
		for range 10 {
			e.Rung()
		}
		require.False(t, e.Expect())
	})
}
