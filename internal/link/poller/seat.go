package poller

import (
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// A seat is the right to spin on one processor. Half of the processors have one,
// and the rest stay with the program. A link goes back to the seat that it had, so
// a spin writes no cache line that another processor uses.
type seat struct {
	taken atomic.Bool

	// claimant is the id of the Spinner that last wanted the seat, until its End.
	claimant atomic.Uint32

	// The rest belongs to whoever has taken the seat. It outlasts a link, or a run
	// of short connections would spin without ever yielding.
	user    uint32 // the id of the Spinner that spun here last
	spins   uint32
	yielder yielder

	_ [2]cpu.CacheLinePad
}

var seats [128]seat

func seatCount() uint32 { return uint32(min(max(int(procs.Load())/2, 1), len(seats))) }

// take reports whether the Spinner with this id now has the seat.
func (s *seat) take(id uint32) bool {
	// If another has wanted it since, connections are taking turns. The next is
	// probably runnable, and a poller serves them all for less.
	if s.claimant.Load() != id && s.claimant.Swap(id) != 0 && runningPollers.Load() > 0 {
		return false
	}
	if !s.taken.CompareAndSwap(false, true) {
		return false
	}
	if s.user != id {
		s.user, s.yielder.sharing = id, 0 // the peer may be another
	}
	return true
}

func (s *seat) leave() { s.taken.Store(false) }
