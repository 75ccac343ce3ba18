package stream

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// This file ends our runs, and says how long Writes then keep to the anchor. It runs under mu,
// unless it says otherwise.

// onSilence takes mu itself. If bytes may be unread, it leaves the end of the run to the next Write,
// which can take them along. A remote run must end anyway, once its reader has had time to recall them.
func (s *Stream) onSilence() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Out.Phase != move.OnLink {
		return
	}
	overdue := s.remote && s.policy.beating
	s.policy.beating = true
	s.leg.StopWrites()
	idle := s.wmu.TryLock()
	if idle {
		s.wmu.Unlock()
	}
	if overdue || s.machine.Out.Raw || idle && s.leg.Backlog() == 0 {
		s.feed(move.Leave, 0)
		s.review()
	} else if s.remote {
		s.policy.beat.Reset(s.answerWait())
	}
}

// giveWay ends our run for a Write that goes on with the anchor. Its bytes would keep the run's
// unread ones from ever going back, so those go first if the kernel has room. No other end
// of a run may do that: a reader that had taken them meanwhile could exit with their repeats
// unread, and so reset us.
func (s *Stream) giveWay() {
	if s.machine.Out.Phase != move.OnLink {
		return
	}
	if !s.policy.beating {
		s.history.sending = tcp
	}
	how, backlog := move.Leave, s.leg.Backlog()
	if backlog > 0 && !s.isHurried() && !s.machine.Out.Raw && s.socket.canHold(backlog) {
		if !s.policy.widened {
			s.policy.widened = true
			s.socket.widen()
		}
		how = move.Retract
	}
	s.feed(how, 0)
	s.review()
}

// isHurried reports whether a wait for the reader could outlast the write deadline.
func (s *Stream) isHurried() bool {
	return !s.writing.at.IsZero() && time.Until(s.writing.at) < 4*s.leg.StallAfter()
}

// fetchWait is how long a Write waits for a remote reader to hand its unread bytes back.
func (s *Stream) fetchWait() time.Duration {
	if s.machine.Out.TakesBack && !s.policy.recalled {
		return s.leg.StallAfter() // it has not asked for that, and may be stopped
	}
	return s.answerWait()
}

// isClogged reports whether the kernel has so much to send that a full ring could not go back behind it.
func (s *Stream) isClogged() bool {
	// Nothing could wait for it to drain: a remote reader's progress is unseen, and a raw program's write may not block.
	if s.remote || s.exposure.raw && !s.machine.Out.Raw {
		return false
	}
	unsent := s.socket.unsent()
	return unsent > beatLen && (s.machine.Out.Raw || unsent > s.socket.sendBuffer()/4)
}

// awaitDrain holds a Write back while the reader gets quickly through a clogged anchor, which a faster
// writer would otherwise never leave. It reports whether it has waited.
func (s *Stream) awaitDrain() bool {
	if !s.machine.MayRise() || s.machine.Out.Raw || s.keepsToAnchor() || s.isHurried() {
		return false
	}
	progress := s.leg.Progress()
	if progress-s.policy.progressAtWait < beatLen || !s.isClogged() {
		return false
	}
	s.policy.progressAtWait = progress
	s.await(earlier(time.Now().Add(s.leg.StallAfter()), s.writing.at))
	return true
}

// leave ends our run for longer than a beat.
func (s *Stream) leave() {
	if s.machine.Out.Phase == move.OnLink {
		s.history.sending = tcp
		s.feed(move.Leave, 0)
		s.review()
	}
}

// anchorLimit is how much a Write gives the anchor before it looks for the link again.
func (s *Stream) anchorLimit() int {
	if s.policy.beating || s.machine.MayRise() && time.Since(s.policy.lastOnAnchor) >= maxWriteGap {
		return beatLen
	}
	return anchorStep
}

// awaitInvitation holds a Write back after a beat, while the reader gets through the
// last run. A writer that is faster than its reader would otherwise fill the anchor each
// time. It reports whether it has waited.
func (s *Stream) awaitInvitation() bool {
	p := &s.policy
	if !p.beating || s.machine.Link != move.Live || time.Since(p.lastOnAnchor) >= maxWriteGap {
		return false
	}
	leg := s.leg
	before := leg.Progress()
	if s.machine.Out.Permit == move.Uninvited {
		s.await(earlier(time.Now().Add(leg.StallAfter()), s.writing.at))
	}
	if leg.Progress() == before {
		p.beating = false
	}
	return true
}
