package stream

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// This file keeps a socket that may be in one of the program's epoll sets from receiving on a
// link. It runs under mu.

// mayBePolled reports false if the socket is known to be in no set of the program's. The
// caller holds mu.
func (s *Stream) mayBePolled() bool {
	e := &s.exposure
	if !e.exposed || e.raw || e.polled {
		return e.polled
	}
	last := lastSurvey()
	if len(last.inodes) > 0 && last.inodes[s.socket.inode()] {
		e.polled = true
		s.history.receiving = tcp
		s.record(tcp, errPolled.Cause)
		return true
	}
	// A program that has sets may have added this socket by reflection, as soon as it had it.
	age := e.linkedAt.Sub(last.began)
	stale := !last.began.After(e.doubtedAt) || age >= surveyEvery || age > 0 && len(last.sets) > 0
	if stale || time.Since(last.began) >= surveyEvery {
		orderSurvey()
	}
	return stale
}

// After maxDoubts Controls in a row that have kept one direction off the link, the other leaves
// too. Each Control costs more than that one gains.
const maxDoubts = 1000

// doubt follows a Control. In a program that has had no sets, runs go on until a survey finds one.
func (s *Stream) doubt(controlEnded time.Time) {
	e := &s.exposure
	delay := followAfter
	if controlEnded.Sub(e.controlledAt) < rareControl {
		delay = shortPatience
	}
	if e.controlledAt = controlEnded; s.leg == nil || len(lastSurvey().sets) > 0 {
		e.doubtedAt = controlEnded
	}
	if delay == followAfter || !e.refused {
		e.doubts = 0
	} else if e.doubts++; e.doubts == maxDoubts && !e.pinned {
		s.pin()
	}
	if e.refused = false; s.leg != nil && !e.pinned && !e.polled && !e.following {
		e.following = true
		time.AfterFunc(delay, s.followControl)
	}
}

// followControl takes mu itself.
func (s *Stream) followControl() {
	s.mu.Lock()
	s.exposure.following = false
	since := time.Now().Add(-followAfter / 2)
	if s.exposure.controlledAt.After(since) {
		since = s.exposure.controlledAt
	}
	s.mu.Unlock()
	awaitSurvey(since)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Life == move.Open {
		s.checkPolled()
	}
}

// checkPolled ends the run of a socket that may have joined a set.
func (s *Stream) checkPolled() {
	m, e := &s.machine, &s.exposure
	if m.In.Plain() || !s.mayBePolled() {
		return
	}
	if !m.In.Recalling() {
		s.feed(move.Recall, 0)
	}
	if e.polled {
		s.awaitUntil(s.answerWait(), func() bool { return m.In.Recall != move.Asked })
	}
}
