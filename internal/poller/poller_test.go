package poller

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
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
					time.Sleep(linger) // around the moment when the poller lets go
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
		if shared.running.Load() {
			return errors.New("the poller is still running")
		}
		return nil
	})
}

func TestSpinsThatMissEndAndBecomeRare(t *testing.T) {
	refreshProcs()
	var s Spinner
	spins := 0
	for range 5000 {
		crowd.until.Store(0)
		if s.Begin() {
			spins++
			require.False(t, s.Spin(func() bool { return false }))
		}
	}
	require.NotZero(t, spins)
	require.Less(t, spins, 50)
	require.Zero(t, spinners.Load())
}

func TestEarnedSpinningIsBounded(t *testing.T) {
	defer refreshProcs()
	spinsAfter := func(processors int32, messages uint32) (spins int) {
		var s Spinner
		s.Earn(messages)
		for again := true; again; again = s.Again() {
			crowd.until.Store(0)
			require.True(t, s.Begin())
			require.False(t, s.Spin(func() bool {
				procs.Store(processors)
				return false
			}))
			spins++
		}
		s.End()
		return spins
	}
	require.Equal(t, 1, spinsAfter(2, 0))
	require.Equal(t, 1+5, spinsAfter(2, 100))
	require.Equal(t, 1+int(maxEarned/spinLimit), spinsAfter(2, 1<<31))
	require.Equal(t, 1, spinsAfter(1, 1<<31))
}

func TestLongWaitsAreACrowd(t *testing.T) {
	const wait = 50 * time.Millisecond
	var c crowding
	for i := range time.Duration(3) {
		c.noteLost(time.Second+i*wait, wait)
	}
	require.True(t, c.at(time.Second+2*wait))
}

func TestOnlySteadyLossIsACrowd(t *testing.T) {
	const slice = 3 * time.Millisecond
	var c crowding
	clock := time.Second
	for range 100 {
		clock += 10 * slice
		c.noteLost(clock, slice)
		require.False(t, c.at(clock))
	}
	for range 100 {
		clock = max(clock, time.Duration(c.until.Load())) + slice
		c.noteLost(clock, slice)
	}
	require.True(t, c.at(clock+maxCrowdedPause-1))
	require.False(t, c.at(clock+maxCrowdedPause))
}
