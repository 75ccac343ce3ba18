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
	// We look for those sets once bytes have been stranded for firstLook, and then ever less often.
	firstLook = 250 * time.Millisecond
	lastLook  = time.Minute

	// A program that waits on the descriptor, and has still not called Read after so long,
	// must be reading that too. Only an error can reach it.
	hopelessAfter = 7 * time.Second
)

var errStranded = fmt.Errorf("the link failed with bytes that the descriptor cannot show: %w", syscall.ECONNRESET)

// stranded is under mu.
type stranded struct {
	looking bool

	ringing    bool
	bell       int    // the eventfd, while ringing
	readAtRing uint64 // of the link's bytes
}

func (s *Stream) isStranded() bool {
	m := s.machine
	return s.leg != nil && s.unread > 0 && m.Life == move.Open && !m.Broken && (m.Link != move.Live || m.In.Recall == move.Late)
}

// tendStranded follows all news of the link, and so comes before a Read of such bytes returns.
func (s *Stream) tendStranded() {
	st := &s.stranded
	if st.ringing && (!s.isStranded() || s.leg.Counters().BytesReceived != st.readAtRing) {
		st.ringing = false
		unix.Close(st.bell)
	}
	if !st.looking && s.exposure.exposed && !s.exposure.raw && s.isStranded() {
		st.looking = true
		go s.wakeProgram()
	}
}

// wakeProgram runs for as long as bytes are stranded.
func (s *Stream) wakeProgram() {
	read, readAt := uint64(0), time.Time{}
	for pause := firstLook; ; pause = min(2*pause, lastLook) {
		time.Sleep(pause)
		sets, known := programsSets()
		s.mu.Lock()
		if s.review(); !s.isStranded() {
			s.stranded.looking = false
			s.mu.Unlock()
			return
		}
		now := s.leg.Counters().BytesReceived
		woken := s.ring(sets)
		switch {
		case now != read || readAt.IsZero():
			read, readAt = now, time.Now()
			if woken {
				pause = time.Millisecond // it may take only some, and wait again
			}
		case s.machine.Link == move.Live || time.Since(readAt) < hopelessAfter || !s.anchorIsQuiet():
		case woken || !known || host.MayBePolling():
			s.hold(errStranded)
			s.feed(move.Stranded, 0)
			s.review()
		}
		s.mu.Unlock()
	}
}

func (s *Stream) anchorIsQuiet() bool { return host.Poll(s.socket, unix.POLLIN) == 0 }

// ring reports whether the program has been woken for the bytes that are next.
func (s *Stream) ring(sets []int) bool {
	st := &s.stranded
	if st.ringing || len(sets) == 0 || !s.anchorIsQuiet() || !s.rmu.TryLock() {
		return st.ringing
	}
	defer s.rmu.Unlock()
	var socket unix.Stat_t
	if s.takeNews(); !s.isStranded() || host.Control(s.socket, func(fd int) error { return unix.Fstat(fd, &socket) }) != nil {
		return false
	}
	bell, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		return false
	}
	for _, set := range sets {
		for _, e := range host.EpollEntries(set) {
			if e.Inode == socket.Ino && e.Event.Events&unix.EPOLLIN != 0 {
				e.Event.Events = unix.EPOLLIN | unix.EPOLLONESHOT
				st.ringing = unix.EpollCtl(set, unix.EPOLL_CTL_ADD, bell, &e.Event) == nil || st.ringing
			}
		}
	}
	st.bell, st.readAtRing = bell, s.leg.Counters().BytesReceived
	if !st.ringing {
		unix.Close(bell)
	}
	return st.ringing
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
	if time.Since(last.at) >= firstLook {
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
