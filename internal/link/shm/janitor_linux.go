package shm

import (
	"errors"
	"io"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

const (
	sweepEvery = 500 * time.Millisecond

	// trimTries is how long we wait for a peer to release what it has not read.
	trimTries = 4
)

// janitor gives the pages of quiet connections and free slots back to the
// kernel. It runs only while there is such work. Its fields are under trunk.mu.
type janitor struct {
	timer *time.Timer
	due   bool
	slots []*slot // whose links have touched pages
}

// usage is what a link has touched in its own rings since it was last trimmed.
type usage struct {
	bulk      int    // bytes, from the start
	cellPages uint32 // beyond the current one
	listed    bool

	sentAtSweep uint32
	tries       int
}

// Memory implements link.Link. Each end counts the rings that it writes.
func (l *Link) Memory() int {
	return int((1+l.usage.cellPages)*cellsPerPage*cellSize) + (l.usage.bulk+pageSize-1)&^(pageSize-1)
}

// Anchor implements link.Trimmer.
func (l *Link) Anchor(needed func() bool) { l.needed = needed }

func (l *Link) anchored() bool { return l.needed != nil }

// keepsSent reports whether the engine may yet ask Sent for messages that it has committed.
func (l *Link) keepsSent() bool { return l.anchored() && l.needed() }

// touched puts the link on the janitor's list.
func (l *Link) touched() {
	if l.usage.listed {
		return
	}
	l.usage.listed = true
	l.trunk.listWithJanitor(l.slot)
}

func (t *trunk) listWithJanitor(s *slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.list(s)
}

func (t *trunk) list(s *slot) {
	if !s.listed {
		s.listed = true
		t.janitor.slots = append(t.janitor.slots, s)
	}
	t.wakeJanitor()
}

func (t *trunk) wakeJanitor() {
	j := &t.janitor
	if j.due || t.freed {
		return
	}
	j.due = true
	if j.timer == nil {
		j.timer = time.AfterFunc(sweepEvery, t.sweep)
	} else {
		j.timer.Reset(sweepEvery)
	}
}

func (j *janitor) stop() {
	if j.timer != nil {
		j.timer.Stop()
	}
}

func (t *trunk) sweep() {
	j := &t.janitor
	t.mu.Lock()
	slots := j.slots
	j.slots, j.due = nil, false
	for _, s := range slots {
		s.listed = false
	}
	t.mu.Unlock()

	// The engine's lock comes before the trunk's.
	slots = slices.DeleteFunc(slots, func(s *slot) bool {
		l := s.link.Load()
		if l == nil {
			return t.settleLeftover(s)
		}
		done := false
		if h, ok := l.handler.Load().(link.Locker); ok {
			h.WhileIdle(func() { done = l.trim() })
		}
		return done
	})

	t.mu.Lock()
	for _, s := range slots {
		t.list(s)
	}
	t.mu.Unlock()
	t.role.sweep()
}

// peerGone reports whether the peer will read no more. A trunk that has failed at
// our end is no sign of that.
func (l *Link) peerGone() bool {
	return l.theirs.ended.Load() != 0 || l.trunk.dead.Load() && errors.Is(l.trunk.cause, io.EOF)
}

// trim gives back the link's pages if it has sent nothing since the last sweep.
// It reports whether the janitor is done with the link.
func (l *Link) trim() bool {
	u := &l.usage
	if u.sentAtSweep != l.sent {
		u.sentAtSweep, u.tries = l.sent, 0
		return false
	}
	gone := l.peerGone()
	if released := l.peerReleased.Load(); released != l.sent && !gone {
		// The peer's engine takes in what nobody is reading, if asked.
		if u.tries++; u.tries <= trimTries {
			l.Nudge()
			return false
		}
		// Its next releases bring us back.
		u.listed = false
		l.trimWaits.Store(true)
		if l.ours.armed.Load()&armRoom == 0 {
			l.ours.roomAt.Store(l.sent)
			l.ours.armed.Or(armRoom)
		}
		return l.peerReleased.Load() == released
	}
	if l.keepsSent() {
		if gone { // the stream may not know, and is to take those bytes back or fail, and close the link
			go l.handler.Load().(link.Handler).Notify()
		}
		return gone
	}
	// A direct link with light traffic keeps the page of its next cell, which spares each
	// end a fault for a message that comes now and then.
	cells := bytesOf(l.out)
	if next := int(l.outIndex(l.sent)) * cellSize; l.ring.size == minRing && !l.anchored() {
		punch(cells[:next])
		punch(cells[next+cellSize:])
	} else {
		punch(cells)
	}
	l.shrinkRing()
	*u = usage{}
	if l.anchored() {
		l.active = false // so its next message brings us back
	}
	return true
}
