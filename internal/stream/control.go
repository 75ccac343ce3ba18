package stream

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

const (
	// A Control that takes longer than this may be waiting for bytes.
	longControl = time.Millisecond

	// One that comes no sooner than this after the last is worth a survey of its own.
	rareControl = 100 * time.Millisecond

	// A Control that ends with bytes waiting may have looked for them. That is a habit once it has
	// followed fewer than habitGap other calls habitRun times in a row, and until as many come
	// without it. The stream receives by TCP meanwhile.
	habitGap = 16
	habitRun = 8
)

// habit is under mu, but for the atomic.
type habit struct {
	anchorCalls atomic.Uint64 // Reads and Writes
	calls       uint64        // on either path, at the last such Control
	run         int
}

func (s *Stream) callsSinceControl() uint64 {
	h, n := &s.exposure.habit, s.history.past
	if s.leg != nil {
		n.Add(s.leg.Counters())
	}
	return h.anchorCalls.Load() + n.MessagesSent + n.MessagesReceived - h.calls
}

func (s *Stream) countControl() {
	h, gap := &s.exposure.habit, s.callsSinceControl()
	switch h.calls += gap; {
	case gap >= habitGap || s.movesAreForced():
		h.run = 0
	case gap > 0:
		if h.run++; h.run == habitRun {
			s.record(tcp, errHabit.Cause)
			s.feed(move.Recall, 0)
		}
	}
}

func (s *Stream) hasHabit() bool {
	return s.exposure.habit.run >= habitRun && s.callsSinceControl() < habitGap
}

// RawControl calls f with the anchor's descriptor, on which it first puts the bytes that
// are unread. Afterwards the stream follows whatever f has done.
func (s *Stream) RawControl(f func(fd uintptr)) (err error) {
	s.mu.Lock()
	if s.machine.Life != move.Open {
		s.mu.Unlock()
		return net.ErrClosed
	}
	raw := s.lendDescriptor()
	s.exposure.controls++
	s.publish(s.machine)
	if s.leg != nil {
		s.prepareControl()
	}
	inRun, hopeless := !s.machine.In.Plain(), s.isHopeless()
	surveys := (inRun || s.wantsRun() || s.machine.Out.Phase == move.OnLink) && time.Since(s.exposure.controlledAt) >= rareControl
	before := s.watchTaking()
	s.mu.Unlock()
	defer func() {
		if tookAhead := s.endControl(surveys, before); tookAhead || hopeless {
			err = errUnreadInLink
		}
	}()
	if inRun {
		defer time.AfterFunc(longControl, s.onLongControl).Stop()
	}
	return bare(raw.Control(f))
}

func (s *Stream) onLongControl() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.exposure.controls == 0 {
		return
	}
	s.checkPollers()
	if s.lookAtOnce(); !s.machine.In.Recalling() {
		s.feed(move.Recall, 0)
	}
}

func (s *Stream) prepareControl() {
	m := &s.machine
	if s.review(); m.Out.Raw {
		s.leave() // a Write may be waiting for the reader
	}
	// Bytes that a Read is about to take are not there to be counted on TCP either.
	if s.unread > 0 && s.rmu.TryLock() {
		s.rmu.Unlock()
		if pause := time.Now().Add(shortPatience); pause.After(s.policy.inviteAt) {
			s.policy.inviteAt = pause
		}
		s.feed(move.Recall, 0)
	}
	s.awaitUntil(s.answerWait(), func() bool {
		// What f writes must overtake neither a note nor bytes that go back.
		mayWrite := (s.confirmed || m.Link != move.Live) && !m.Out.Owes() && m.Out.Phase != move.Fetching
		return mayWrite && m.In.Recall != move.Asked
	})
}

// A taking is what the program had taken from the anchor before a Control.
type taking struct {
	endAhead    bool // not the peer's FIN, which may come behind a run
	read        uint64
	countsPeeks bool
}

// watchTaking comes before a callback that could take what the anchor has behind the link's bytes.
// The kernel counts its reads anyway, and from Linux 6.9 on can count its peeks.
func (s *Stream) watchTaking() taking {
	if s.machine.In.Plain() {
		return taking{}
	}
	before := taking{endAhead: !s.socket.endTaken(), read: s.in.read.Load()}
	if s.unread > 0 && s.machine.In.Before == 0 && s.socket.waiting() > 0 && s.rmu.TryLock() {
		before.countsPeeks = s.socket.countPeeks()
		s.in.peeksCounted = s.in.peeksCounted || before.countsPeeks
		s.rmu.Unlock()
	}
	return before
}

// stopCountingPeeks comes before any of our own.
func (s *Stream) stopCountingPeeks() {
	if s.in.peeksCounted {
		s.in.peeksCounted, s.in.peekedAhead = false, s.socket.stopCountingPeeks() > 0
	}
}

// readAhead reports whether the program has read the anchor's later bytes or its FIN through the
// descriptor, ahead of bytes that could not leave the link. A Read can take a FIN too, along
// with the anchor's last bytes, so none may have come since.
func (s *Stream) readAhead(before taking) bool {
	if s.machine.In.Plain() || !s.rmu.TryLock() {
		return false
	}
	defer s.rmu.Unlock()
	s.takeNews()
	in, undisturbed := &s.machine.In, s.in.read.Load() == before.read
	wasAtGap := in.Phase == move.AtGap
	if s.countForeignReads(); in.Phase == move.AtGap {
		return !wasAtGap
	}
	return before.endAhead && undisturbed && s.unread > 0 && in.Repeats == 0 && !s.in.shut && s.socket.endTaken()
}

// endControl follows a callback, and reports whether it got bytes out of turn.
func (s *Stream) endControl(surveys bool, before taking) (tookAhead bool) {
	now := time.Now()
	if surveys {
		surveyIfQuick(now)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e := &s.exposure
	if before.countsPeeks {
		s.stopCountingPeeks()
		tookAhead, s.in.peekedAhead = s.in.peekedAhead, false
	}
	if s.doubt(now); s.leg != nil && s.machine.Life == move.Open {
		s.checkBypass()
		s.checkOptions()
		tookAhead = s.readAhead(before) || tookAhead
		s.checkPolled()
	}
	if s.machine.Life == move.Open && (s.unread > 0 || s.socket.waiting() > 0) {
		s.countControl()
	}
	e.controls--
	e.lent = true
	s.publish(s.machine)
	s.review()
	return tookAhead
}
