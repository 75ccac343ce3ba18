package stream

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// This file keeps a socket that the program waits for from receiving on a link, and one of which
// it has a copy from using a link at all. It runs under mu.

func (s *Stream) markPolled() {
	s.exposure.polled = true
	s.history.receiving = tcp
	s.record(tcp, errPolled.Cause)
}

// checkPollers is for a moment at which a thread may be waiting for the socket in vain.
func (s *Stream) checkPollers() {
	if e := &s.exposure; e.exposed && !e.raw && !e.polled {
		if found, _ := pollersOf(s.socket.inode()); len(found) > 0 {
			s.markPolled()
		}
	}
}

// checkCopied lets Writes go round the machine again, once a survey has followed the last Control.
func (s *Stream) checkCopied() {
	switch e, last := &s.exposure, lastSurvey(); {
	case !e.exposed || e.raw || e.pinned:
	case len(last.Copied) > 0 && last.Copied[s.socket.inode()]:
		s.checkBypass()
		s.pin()
	case !e.mayBeCopied:
	case last.began.After(e.controlledAt):
		s.checkBypass()
		e.mayBeCopied = false
		s.publishSending()
	case !e.following:
		orderSurvey()
	}
}

// mayBePolled reports false if the socket is known to be in no set of the program's. The
// caller holds mu.
func (s *Stream) mayBePolled() bool {
	e := &s.exposure
	if !e.exposed || e.raw || e.polled {
		return e.polled
	}
	last := lastSurvey()
	if len(last.inodes) > 0 && last.inodes[s.socket.inode()] {
		s.markPolled()
		return true
	}
	// A program that has sets may have added this socket by reflection, as soon as it had it.
	age := e.linkedAt.Sub(last.began)
	stale := !last.began.After(e.doubtedAt) || age >= surveyEvery || age > 0 && len(last.EpollSets) > 0
	if stale || time.Since(last.began) >= surveyEvery {
		orderSurvey()
	}
	return stale
}

// doubt follows a Control. In a program that has had no sets, runs go on until a survey finds one.
func (s *Stream) doubt(controlEnded time.Time) {
	e := &s.exposure
	delay := followAfter
	if controlEnded.Sub(e.controlledAt) < shortPatience/2 {
		delay = shortPatience
	}
	if controlEnded.After(e.controlledAt) {
		e.controlledAt = controlEnded
	}
	e.mayBeCopied = !e.pinned && !e.raw
	if s.leg == nil || len(lastSurvey().EpollSets) > 0 {
		e.doubtedAt = e.controlledAt
	}
	if s.leg != nil && !e.pinned && !e.following {
		e.following = true
		time.AfterFunc(delay, s.followControl)
	}
}

// followControl takes mu itself.
func (s *Stream) followControl() {
	since := time.Now()
	awaitSurvey(since.Add(-followAfter / 2))
	s.mu.Lock()
	defer s.mu.Unlock()
	e := &s.exposure
	e.following = s.machine.Life == move.Open && !e.pinned && e.controlledAt.After(since.Add(-followAfter/2))
	if e.following {
		time.AfterFunc(shortPatience, s.followControl)
	}
	if s.machine.Life == move.Open {
		s.checkPolled()
	}
}

// checkPolled ends the run of a socket that may have joined a set.
func (s *Stream) checkPolled() {
	m, e := &s.machine, &s.exposure
	if s.checkCopied(); m.In.Plain() || !s.mayBePolled() {
		return
	}
	if !m.In.Recalling() {
		s.feed(move.Recall, 0)
	}
	if e.polled {
		s.awaitUntil(s.answerWait(), func() bool { return m.In.Recall != move.Asked })
	}
}
