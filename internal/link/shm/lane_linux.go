package shm

import (
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// A lane is a share of a trunk's segments that has a ready set of its own, so that
// several pollers can serve one trunk. It is a poller.Source. With n lanes, segment
// i belongs to lane i mod n, whose ready set is in the header of its first segment.
type lane struct {
	trunk  *trunk
	ours   *trunkSide
	entry  *poller.Entry
	blocks atomic.Pointer[[]*block] // replaced, never changed

	// relaying says that the last doorbell was late, and rang for several links.
	relaying atomic.Bool

	_ [lineSize]byte

	// The entry's lock guards the rest.
	sleeping  bool
	sleptAt   time.Time
	lastWoken *slot
	streak    int // how often in a row it has been woken again, up to loneStreak
}

// loneStreak marks a lone conversation. Among a few busy connections, one often
// comes twice in a row by chance.
const loneStreak = 3

// newLane returns a lane that is asleep and has no blocks.
func newLane(t *trunk, ours *trunkSide) *lane {
	ln := &lane{trunk: t, ours: ours, sleeping: true}
	ln.blocks.Store(new([]*block))
	ln.entry = poller.NewEntry(ln)
	t.arms.Add(1)
	ours.sleeping.Store(1)
	return ln
}

// signal puts s in the peer's ready set.
func (t *trunk) signal(s *slot) {
	b := s.block
	b.peerReady.Or(1 << (s.index % slotsPerSegment))
	if b.peerSleeping.Load() != 0 && b.peerSleeping.Swap(0) != 0 {
		t.sock.ring()
	}
}

// Poll implements poller.Source.
func (ln *lane) Poll() bool {
	late, relayed := false, make([]*Link, 0, 8)
	if ln.sleeping {
		late = time.Since(ln.sleptAt) >= lateAfter && !poller.InBubble()
		if !late && ln.relaying.Load() {
			ln.relaying.Store(false)
		}
		ln.sleeping = false
		ln.ours.sleeping.Store(0)
	}
	woken, answer := 0, false
	for i, b := range *ln.blocks.Load() {
		if ln.ours.ready[i].Load() == 0 {
			continue
		}
		set := ln.ours.ready[i].Swap(0)
		// Overlap the cache misses of a batch.
		for set := set; set != 0; set &= set - 1 {
			if l := b.slots[bits.TrailingZeros64(set)].link.Load(); l != nil {
				if a := l.awaited.Load(); a != 0 {
					cpu.PrefetchRead(l.in[a>>awaitedCellShift].first())
				}
			}
		}
		for ; set != 0; set &= set - 1 {
			s := &b.slots[bits.TrailingZeros64(set)]
			if ln.streak = min(ln.streak+1, loneStreak); s != ln.lastWoken {
				ln.lastWoken, ln.streak = s, 0
			}
			if l := s.link.Load(); l != nil && late {
				relayed = append(relayed, l)
			} else if l != nil {
				was := l.notify()
				answer = was&awaitedAnswer != 0 && ln.streak == loneStreak || was&awaitedDial != 0
			} else {
				ln.trunk.role.unclaimed(s)
				answer = true
			}
			woken++
		}
	}
	if len(relayed) > 0 {
		ln.wakeLate(relayed)
	}
	ln.entry.Caught(woken, answer && woken == 1)
	return woken > 0
}

// Sleep implements poller.Source.
func (ln *lane) Sleep() bool {
	ln.sleeping, ln.sleptAt = true, time.Now()
	ln.trunk.arms.Add(1)
	ln.ours.sleeping.Store(1)
	return !ln.anyReady()
}

func (ln *lane) anyReady() bool {
	for i := range *ln.blocks.Load() {
		if ln.ours.ready[i].Load() != 0 {
			return true
		}
	}
	return false
}

// serve polls the lane if the doorbell may have rung for it. It reports whether a
// poller or the doorbell will bring its next event.
func (ln *lane) serve() bool {
	return ln.ours.sleeping.Load() != 0 && !ln.anyReady() || ln.entry.Serve()
}
