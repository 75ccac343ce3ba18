package stream

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

// The kernel cannot wake an epoll set for bytes on a link, so a socket that is in one of the
// program's own receives by TCP. Only a search of all descriptors finds those sets. The
// process's streams share that.

const (
	// Streams that receive on links renew the survey so often, for a descriptor that was
	// added to a set outside Control.
	surveyEvery = time.Second

	// Surveys take one part in surveyShare of any time that is longer than surveySpan. Their
	// cost is reckoned, since a clock would count our waits for a processor too.
	surveyShare = 20
	surveySpan  = 400 * time.Millisecond

	costOfSurvey = 20 * time.Microsecond
	costOfNumber = 100 * time.Nanosecond
	costOfEntry  = 4 * time.Microsecond
)

// A survey is what one search has found. It never changes.
type survey struct {
	began  time.Time
	sets   []int           // but for ours and the runtime's
	inodes map[uint64]bool // of the files in them
}

var surveys struct {
	last    atomic.Pointer[survey] // or nil
	ordered atomic.Bool

	sync.Mutex // held for a search, and never with Stream.mu
	paidAt     time.Time
}

func lastSurvey() survey {
	if last := surveys.last.Load(); last != nil {
		return *last
	}
	return survey{}
}

// surveyNow sees to it that the last survey began after since, unless it fails. If there have
// been too many, it returns how long that must wait.
func surveyNow(since time.Time) time.Duration {
	surveys.Lock()
	defer surveys.Unlock()
	found := &survey{began: time.Now(), inodes: map[uint64]bool{}}
	if lastSurvey().began.After(since) {
		return 0
	} else if wait := surveys.paidAt.Sub(found.began); wait > 0 {
		return wait
	}
	numbers, err := host.DescriptorNumbers()
	if err == nil && withWatchedSet(func(ours int) { found.sets = host.EpollSetsWithout(ours, numbers) }) {
		for _, set := range found.sets {
			for _, entry := range host.EpollEntries(set) {
				found.inodes[entry.Inode] = true
			}
		}
		surveys.last.Store(found)
	}
	if floor := found.began.Add(-surveySpan); surveys.paidAt.Before(floor) {
		surveys.paidAt = floor
	}
	cost := costOfSurvey + time.Duration(numbers)*costOfNumber + time.Duration(len(found.inodes))*costOfEntry
	surveys.paidAt = surveys.paidAt.Add(surveyShare * cost)
	return 0
}

// orderSurvey has one made in the background.
func orderSurvey() {
	if surveys.ordered.Load() || surveys.ordered.Swap(true) {
		return
	}
	go func() {
		defer surveys.ordered.Store(false)
		for wait := surveyNow(time.Now()); wait > 0; wait = surveyNow(time.Now()) {
			time.Sleep(wait)
		}
	}()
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
		e.polled = true
		s.recordLasting(errPolled)
		return true
	}
	// A program that has sets may have added this socket by reflection, as soon as it had it.
	stale := !last.began.After(e.controlledAt) || len(last.sets) > 0 && last.began.Before(e.linkedAt)
	if stale || time.Since(last.began) >= surveyEvery {
		orderSurvey()
	}
	return stale
}
