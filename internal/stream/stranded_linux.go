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
// program's own epoll sets, which can only have got the socket since the run was invited, and
// end the waits of its threads in poll and select.

const (
	// We look for those sets, and renew the alarm, every lookEvery. While the program does not
	// wake, the pause grows up to lastLook.
	lookEvery = 250 * time.Millisecond
	lastLook  = 2 * time.Second

	// A writer that has not answered for so long is stopped, and not just slow.
	stoppedAfter = time.Second

	// A program that keeps polling the socket or looking at it in Control, and has still not called
	// Read after so long, may be waiting to see the bytes there. Only an error can reach it.
	hopelessAfter = 7 * time.Second
)

var errStranded = fmt.Errorf("the link failed with bytes that the descriptor cannot show: %w", syscall.ECONNRESET)

// stranded is under mu.
type stranded struct {
	timer *time.Timer // nil unless bytes are stranded
	began time.Time
	pause time.Duration
	alarm alarm
	again bool // it is to be rung as soon as that can be

	// These are about the next byte.
	read         uint64    // its place in the stream
	since        time.Time // it has been the next
	announced    bool      // the program has had an event for it
	pollingSince time.Time // each look has found a thread that polls for it
}

func (s *Stream) isStranded() bool {
	m := s.machine
	// Each Control asks anew.
	unanswered := m.In.Recall == move.Late || m.In.Recall == move.Asked && s.stranded.timer != nil
	refused := m.In.Recall == move.Answered && s.unread > m.In.Repeats
	return s.leg != nil && s.unread > 0 && m.Life == move.Open && !m.Broken && (m.Link != move.Live || unanswered || refused)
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
	switch read := s.leg.Counters().BytesReceived + s.in.read.Load(); {
	case st.timer == nil:
		*st = stranded{timer: time.AfterFunc(lookEvery, s.wakeProgram), began: time.Now(), again: s.exposure.polled, read: read, since: time.Now()}
	case read != st.read:
		again := st.alarm.hush() || st.announced || st.again
		*st = stranded{timer: st.timer, began: st.began, again: again, read: read, since: time.Now()}
		st.timer.Reset(lookEvery)
	case !s.mayRing():
		st.alarm.hush()
		st.again, st.announced = true, false
	}
	if st.again && s.mayRing() {
		st.timer.Reset(0)
	}
}

// wakeProgram takes mu itself. It makes a new alarm, which thus follows the program's sets.
func (s *Stream) wakeProgram() {
	surveyNow(time.Now().Add(-lookEvery), 0)
	s.mu.Lock()
	defer s.mu.Unlock()
	idle := s.rmu.TryLock()
	s.takeNews()
	if st := &s.stranded; st.timer != nil {
		heard := st.alarm.hush()
		st.announced, st.again = st.announced || heard, false
		st.pause = min(max(2*st.pause, shortPatience), lastLook)
		if idle && !host.Readable(s.socket) {
			s.watchPolling()
			if s.mayRing() {
				st.alarm.ring(s.socket, lastSurvey().EpollSets, !st.announced)
			}
		}
		if heard || !st.pollingSince.IsZero() {
			st.pause = min(st.pause, lookEvery)
		}
		if st.timer != nil {
			st.timer.Reset(st.pause)
		}
	}
	if idle {
		s.rmu.Unlock()
		s.review()
	}
}

// lookAtOnce is for a Control that may have begun to wait.
func (s *Stream) lookAtOnce() {
	if st := &s.stranded; st.timer != nil {
		st.pause = 0
		st.timer.Reset(0)
	}
}

// watchPolling wakes a thread that waits in poll or select. If that cannot be, as on a copy of
// the descriptor, or never leads to a Read, a failed link's stream is reset.
func (s *Stream) watchPolling() {
	st, failed := &s.stranded, s.machine.Link != move.Live
	if !s.isPolledNow() {
		st.pollingSince = time.Time{}
		return
	}
	if s.checkPollers(); st.pollingSince.IsZero() {
		st.pollingSince = time.Now()
	}
	switch {
	case failed && time.Since(st.pollingSince) >= hopelessAfter:
		s.hold(errStranded)
		s.feed(move.Stranded, 0)
	case s.exposure.controls > 1 || s.exposure.rawWriting:
		// Another callback would meet the stand-in.
	case failed || time.Since(st.began) >= stoppedAfter:
		st.announced, s.out.diverted = true, true
		_ = host.Control(s.socket, host.FeignInput) // the next look tries again
	}
}

func (s *Stream) isPolledNow() bool {
	found, err := pollersOf(s.socket.inode())
	if err != nil {
		since := s.stranded.pollingSince
		return s.exposure.controls > 0 && (since.IsZero() || s.exposure.controlledAt.Before(since))
	}
	return len(found) > 0
}

// isHopeless reports whether a Control that is not the first is to say that the descriptor lacks bytes.
func (s *Stream) isHopeless() bool {
	st := &s.stranded
	return st.timer != nil && time.Since(st.since) >= hopelessAfter && s.exposure.controlledAt.After(st.since) && s.socket.waiting() == 0
}
