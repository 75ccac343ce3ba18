package shm

import (
	"slices"
	"sync/atomic"
	"time"
)

// lateAfter is how long a lane must have slept for its doorbell to count as late. A
// program whose processors all compute hears of one only as a time slice ends.
const lateAfter = 500 * time.Microsecond

// A relay wakes several links in turn, each when the one before it waits again.
//
// Go runs the goroutine that was woken last at once, and puts the others at the back
// of the processor's queue. If a goroutine that only computes is in that queue, they
// wait for its whole time slice. In a relay each is the last.
type relay struct {
	links []*Link
	taken atomic.Int32

	// A relay outlasts its lane's Poll, and its links may close meanwhile. So it holds
	// the trunk's mappings until this has counted them all.
	notified atomic.Int32
}

// wakeLate wakes the links that a late doorbell has rung for.
func (ln *lane) wakeLate(links []*Link) {
	ln.relaying.Store(len(links) > 1)
	if len(links) == 1 {
		links[0].notify()
		return
	}
	ln.trunk.hold()
	r := &relay{links: slices.Clone(links)}
	// This goes to the back of the queue, where the links would have been. So none waits
	// much longer than it would have, if a program does not come back or a processor is idle.
	go r.finish()
	r.pass()
}

// pass notifies links up to the next that is waiting, and reports whether there was one.
func (r *relay) pass() bool {
	for {
		i := int(r.taken.Add(1)) - 1
		if i >= len(r.links) {
			return false
		}
		l := r.links[i]
		l.relay.Store(r)
		awaited := l.notify()
		if int(r.notified.Add(1)) == len(r.links) {
			l.trunk.dropHold()
		}
		if awaited != 0 {
			return true
		}
		l.relay.CompareAndSwap(r, nil)
	}
}

func (r *relay) finish() {
	for r.pass() {
	}
}

// passRelay is called by a link that is about to wait. The caller holds the engine's
// lock, under which no other link may be notified.
func (l *Link) passRelay() {
	if r := l.relay.Load(); r != nil && l.relay.CompareAndSwap(r, nil) && int(r.taken.Load()) < len(r.links) {
		go r.pass()
	}
}
