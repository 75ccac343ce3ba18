package stream

import (
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
)

// Unread bytes are stranded if they cannot go back to the anchor, because their link has ended
// or their writer is stopped. The kernel then wakes nobody. So we ring an alarm in the
// program's own epoll sets.

const (
	// We look for those sets, and renew the alarm, every lookEvery. While the program does not
	// wake, the pause grows up to lastLook.
	lookEvery = 250 * time.Millisecond
	lastLook  = 8 * time.Second

	// A program that waits on the descriptor, and has still not called Read after so long,
	// must be reading that too. Only an error can reach it.
	hopelessAfter = 7 * time.Second
)

var errStranded = fmt.Errorf("the link failed with bytes that the descriptor cannot show: %w", syscall.ECONNRESET)

// stranded is under mu.
type stranded struct {
	timer *time.Timer // nil unless bytes are stranded
	pause time.Duration
	alarm alarm
	again bool // it is to be rung as soon as that can be
	woke  bool // the program has heard it since the last look

	// These are about the next byte.
	read         uint64    // its place among the link's
	announced    bool      // the program has had an event for it
	waitedAt     time.Time // it was last seen to wait
	waitingSince time.Time // it has kept doing so
}

func (s *Stream) isStranded() bool {
	m := s.machine
	// Each Control asks anew.
	unanswered := m.In.Recall == move.Late || m.In.Recall == move.Asked && s.stranded.timer != nil
	return s.leg != nil && s.unread > 0 && m.Life == move.Open && !m.Broken && (m.Link != move.Live || unanswered)
}

// mayRing is false while Control may be changing the program's sets, or a Read would wait.
func (s *Stream) mayRing() bool { return s.exposure.controls == 0 && s.machine.In.Recall != move.Asked }

// tendStranded follows all news of the link, and so comes before a Read of such bytes returns.
func (s *Stream) tendStranded() {
	st := &s.stranded
	if !s.exposure.exposed || s.exposure.raw || !s.isStranded() {
		if st.timer != nil {
			st.alarm.hush()
			st.timer.Stop()
			st.timer = nil
		}
		return
	}
	switch read := s.leg.Counters().BytesReceived; {
	case st.timer == nil:
		*st = stranded{timer: time.AfterFunc(lookEvery, s.wakeProgram), read: read}
	case read != st.read:
		again := st.alarm.hush() || st.announced || st.again
		*st = stranded{timer: st.timer, again: again, read: read}
		st.timer.Reset(lookEvery)
	case !s.mayRing():
		heard := st.alarm.hush()
		st.woke, st.again, st.announced = st.woke || heard, true, false
	}
	if st.again && s.mayRing() {
		st.timer.Reset(0)
	}
}

// wakeProgram takes mu itself. It makes a new alarm, which thus follows the program's sets.
func (s *Stream) wakeProgram() {
	sets, known := programsSets()
	s.mu.Lock()
	defer s.mu.Unlock()
	idle := s.rmu.TryLock()
	s.takeNews()
	if st := &s.stranded; st.timer != nil {
		heard := st.alarm.hush()
		woke := heard || st.woke
		st.announced, st.again, st.woke = st.announced || heard, false, false
		st.pause = min(max(2*st.pause, lookEvery), lastLook)
		if woke {
			st.pause = lookEvery
		}
		st.timer.Reset(st.pause)
		if idle && !host.Readable(s.socket) {
			s.watchHopeless(woke || !known)
			if s.mayRing() {
				st.alarm.ring(s.socket, sets, !st.announced)
			}
		}
	}
	if idle {
		s.rmu.Unlock()
		s.review()
	}
}

// watchHopeless resets a stream whose program keeps waking or polling, and takes no byte.
func (s *Stream) watchHopeless(woke bool) {
	st, now := &s.stranded, time.Now()
	if s.machine.Link == move.Live || !woke && !host.MayBePolling() {
		if now.Sub(st.waitedAt) >= lookEvery {
			st.waitingSince = time.Time{}
		}
		return
	}
	st.waitedAt = now
	if st.waitingSince.IsZero() {
		st.waitingSince = now
	} else if now.Sub(st.waitingSince) >= hopelessAfter {
		s.hold(errStranded)
		s.feed(move.Stranded, 0)
	}
}
