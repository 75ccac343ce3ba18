package stream

import (
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
)

// Unread bytes are stranded if they cannot go back to the anchor, because their link has ended
// or their writer is stopped. The kernel then wakes nobody. So we put an eventfd that is ready
// into each epoll set in which the program waits for the socket, under the socket's own data.

const (
	// We look for those sets, and renew the eventfd, every lookEvery. While the process has no
	// such set, the pause grows up to lastLook.
	lookEvery = 250 * time.Millisecond
	lastLook  = time.Minute

	// A program that waits on the descriptor, and has still not called Read after so long,
	// must be reading that too. Only an error can reach it.
	hopelessAfter = 7 * time.Second
)

var errStranded = fmt.Errorf("the link failed with bytes that the descriptor cannot show: %w", syscall.ECONNRESET)

// stranded is under mu.
type stranded struct {
	timer *time.Timer // nil unless bytes are stranded
	pause time.Duration

	read         uint64    // of the link's bytes
	waitingSince time.Time // the program was first seen to wait for the next of them

	bell   int   // the eventfd
	rungIn []int // the sets that have it
}

func (s *Stream) isStranded() bool {
	m := s.machine
	return s.leg != nil && s.unread > 0 && m.Life == move.Open && !m.Broken && (m.Link != move.Live || m.In.Recall == move.Late)
}

// tendStranded follows all news of the link, and so comes before a Read of such bytes returns.
func (s *Stream) tendStranded() {
	st := &s.stranded
	switch is := s.exposure.exposed && !s.exposure.raw && s.isStranded(); {
	case is && st.timer == nil:
		*st = stranded{timer: time.AfterFunc(lookEvery, s.wakeProgram), read: s.leg.Counters().BytesReceived}
	case st.timer == nil:
	case !is:
		st.hush()
		st.timer.Stop()
		st.timer = nil
	case s.leg.Counters().BytesReceived != st.read:
		next := lookEvery
		if len(st.rungIn) > 0 {
			next = 0 // the program may now wait for the rest
		}
		st.hush()
		*st = stranded{timer: st.timer, read: s.leg.Counters().BytesReceived}
		st.timer.Reset(next)
	}
}

func (st *stranded) hush() {
	if len(st.rungIn) > 0 {
		unix.Close(st.bell)
		st.rungIn = nil
	}
}

// heard reports whether the program has taken the bell's event, which disarms it.
func (st *stranded) heard() bool {
	return slices.ContainsFunc(st.rungIn, func(set int) bool {
		return slices.ContainsFunc(host.EpollEntries(set), func(e host.EpollEntry) bool {
			return e.FD == st.bell && e.Event.Events&unix.EPOLLIN == 0
		})
	})
}

// wakeProgram takes mu itself.
func (s *Stream) wakeProgram() {
	sets, known := programsSets()
	s.mu.Lock()
	defer s.mu.Unlock()
	st := &s.stranded
	idle := s.rmu.TryLock()
	s.takeNews()
	if st.timer != nil {
		st.pause = min(max(2*st.pause, lookEvery), lastLook)
		if len(sets) > 0 {
			st.pause = lookEvery
		}
		st.timer.Reset(st.pause)
	}
	if !idle {
		return
	}
	if st.timer != nil && host.Poll(s.socket, unix.POLLIN) == 0 {
		s.giveUpOnReader(known)
		s.ring(sets)
	}
	s.rmu.Unlock()
	s.review()
}

// giveUpOnReader resets a stream whose program keeps waiting, and takes no byte.
func (s *Stream) giveUpOnReader(setsKnown bool) {
	st := &s.stranded
	switch {
	case s.machine.Link == move.Live || setsKnown && !st.heard() && !host.MayBePolling():
		st.waitingSince = time.Time{}
	case st.waitingSince.IsZero():
		st.waitingSince = time.Now()
	case time.Since(st.waitingSince) >= hopelessAfter:
		s.hold(errStranded)
		s.feed(move.Stranded, 0)
	}
}

// ring makes a new bell, so that it follows what the program has done with its sets. The
// caller holds rmu too.
func (s *Stream) ring(sets []int) {
	st := &s.stranded
	st.hush()
	var socket unix.Stat_t
	if len(sets) == 0 || host.Control(s.socket, func(fd int) error { return unix.Fstat(fd, &socket) }) != nil {
		return
	}
	bell, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		return
	}
	for _, set := range sets {
		for _, e := range host.EpollEntries(set) {
			wanted := e.Inode == socket.Ino && e.Event.Events&unix.EPOLLIN != 0
			e.Event.Events = unix.EPOLLIN | unix.EPOLLONESHOT
			if wanted && unix.EpollCtl(set, unix.EPOLL_CTL_ADD, bell, &e.Event) == nil {
				st.bell, st.rungIn = bell, append(st.rungIn, set)
			}
		}
	}
	if len(st.rungIn) == 0 {
		unix.Close(bell)
	}
}

// lastSets spares streams that are stranded together a search each.
var lastSets struct {
	sync.Mutex
	at   time.Time
	sets []int
	err  error
}

// programsSets returns the process's epoll sets but for ours and the runtime's, which holds ours.
func programsSets() (sets []int, known bool) {
	last := &lastSets
	last.Lock()
	defer last.Unlock()
	if time.Since(last.at) >= lookEvery {
		watched.Lock()
		ours := watched.fd
		watched.Unlock()
		last.sets, last.err = host.EpollSets()
		last.sets = slices.DeleteFunc(last.sets, func(set int) bool {
			return set == ours || slices.ContainsFunc(host.EpollEntries(set), func(e host.EpollEntry) bool { return e.FD == ours })
		})
		last.at = time.Now()
	}
	return last.sets, last.err == nil
}
