package stream

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// The kernel cannot wake an epoll set for bytes on a link, so a socket that is in one of the
// program's own receives by TCP. One of which the program has a copy stays on TCP altogether.
// Only a search of all descriptors finds those. The process's streams share that.

const (
	// Streams that receive on links renew the survey so often, for a descriptor that was
	// added to a set outside Control.
	surveyEvery = time.Second

	// Surveys take one part in surveyShare of a processor, over any time longer than surveySpan.
	surveyShare = 20
	surveySpan  = 400 * time.Millisecond

	// A Control waits for a survey unless the last one took longer, or there are more descriptors.
	quickSurvey      = 200 * time.Microsecond
	quickDescriptors = 200

	// Another follows it after followAfter, when the program has used any copy that it has made.
	followAfter = time.Millisecond
)

// A survey is what one search has found. It never changes.
type survey struct {
	began time.Time
	cost  time.Duration
	host.Descriptors
	inodes map[uint64]bool // of the files in the sets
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
// been too many, it returns how long that must wait. limit is as for host.ListDescriptors.
func surveyNow(since time.Time, limit int) time.Duration {
	surveys.Lock()
	defer surveys.Unlock()
	found := &survey{began: time.Now(), inodes: map[uint64]bool{}}
	if lastSurvey().began.After(since) {
		return 0
	} else if wait := surveys.paidAt.Sub(found.began); wait > 0 {
		return wait
	}
	var err error
	if found.cost = costOf(func() { err = found.search(limit) }); err == nil {
		surveys.last.Store(found)
	}
	if floor := found.began.Add(-surveySpan); surveys.paidAt.Before(floor) {
		surveys.paidAt = floor
	}
	surveys.paidAt = surveys.paidAt.Add(surveyShare * found.cost)
	return 0
}

func (found *survey) search(limit int) (err error) {
	found.Descriptors, err = programsDescriptors(limit)
	for _, set := range found.EpollSets {
		entries, err := host.EpollEntries(set)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			found.inodes[entry.Inode] = true
		}
	}
	return err
}

// costOf runs f, and returns the processor time that it took.
func costOf(f func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before) // every Linux has that clock
	f()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}

// surveyIfQuick is surveyNow for a call of the program's.
func surveyIfQuick(since time.Time) {
	if lastSurvey().cost <= quickSurvey && !surveys.ordered.Load() {
		surveyNow(since, quickDescriptors)
	}
}

// orderSurvey has one made in the background.
func orderSurvey() {
	if surveys.ordered.Load() || surveys.ordered.Swap(true) {
		return
	}
	go func() {
		defer surveys.ordered.Store(false)
		awaitSurvey(time.Now())
	}()
}

func awaitSurvey(since time.Time) {
	for wait := surveyNow(since, 0); wait > 0; wait = surveyNow(since, 0) {
		time.Sleep(wait)
	}
}

// Looks at the process's threads take one part in pollersShare of a processor.
const pollersShare = 100

type pollersLook struct {
	renewAt time.Time
	found   map[uint64][]host.Poller
	err     error
}

var pollers struct {
	last       atomic.Pointer[pollersLook] // or nil
	sync.Mutex                             // held for a look, and never waited for
}

// pollersOf returns the threads that waited for a socket in poll or select at the last look.
func pollersOf(inode uint64) ([]host.Poller, error) {
	last := pollers.last.Load()
	if (last == nil || time.Now().After(last.renewAt)) && pollers.TryLock() {
		defer pollers.Unlock()
		last = new(pollersLook)
		cost := costOf(func() { last.found, last.err = host.Pollers() })
		last.renewAt = time.Now().Add(pollersShare * cost)
		pollers.last.Store(last)
	}
	if last == nil {
		return nil, nil
	}
	return last.found[inode], last.err
}
