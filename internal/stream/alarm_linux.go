package stream

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// An alarm is an eventfd that gives one event in each epoll set where the program waits for a
// socket, under that socket's own data. The zero value is silent.
type alarm struct {
	fd     int
	places []place
}

// A place is a socket's entry in a set.
type place struct {
	set int
	host.EpollEntry
}

func (p place) isOneShot() bool { return p.Event.Events&unix.EPOLLONESHOT != 0 }
func (p place) isEdge() bool    { return p.Event.Events&(unix.EPOLLET|unix.EPOLLONESHOT) == unix.EPOLLET }

func (p place) control(op, fd int, events uint32) error {
	p.Event.Events = events
	return unix.EpollCtl(p.set, op, fd, &p.Event)
}

// ring leaves out edge-triggered entries unless edge is set.
func (a *alarm) ring(anchor socket, sets []int, edge bool) {
	var file unix.Stat_t
	if len(sets) == 0 || host.Control(anchor, func(fd int) error { return unix.Fstat(fd, &file) }) != nil {
		return
	}
	fd, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		return
	}
	for _, set := range sets {
		for _, entry := range host.EpollEntries(set) {
			p := place{set, entry}
			if p.Inode != file.Ino || p.Event.Events&unix.EPOLLIN == 0 || p.isEdge() && !edge {
				continue
			}
			if p.isOneShot() {
				_ = p.control(unix.EPOLL_CTL_MOD, p.FD, unix.EPOLLONESHOT) // our event uses the shot up
			}
			_ = p.control(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN|unix.EPOLLONESHOT) // if this fails, hush gives the shot back
			a.fd, a.places = fd, append(a.places, p)
		}
	}
	if !a.ringing() {
		unix.Close(fd)
	}
}

func (a *alarm) ringing() bool { return len(a.places) > 0 }

// hush reports whether the program has taken an event.
func (a *alarm) hush() (heard bool) {
	if !a.ringing() {
		return false
	}
	_, _ = unix.Read(a.fd, make([]byte, 8)) // from here on it cannot be heard
	for _, p := range a.places {
		var fired, untouched bool
		for _, e := range host.EpollEntries(p.set) {
			disarmed := e.Event.Events&^(unix.EPOLLERR|unix.EPOLLHUP|unix.EPOLLET) == unix.EPOLLONESHOT
			fired = fired || e.FD == a.fd && disarmed
			untouched = untouched || e.FD == p.FD && e.Inode == p.Inode && disarmed
		}
		if !fired && untouched && p.isOneShot() {
			_ = p.control(unix.EPOLL_CTL_MOD, p.FD, p.Event.Events) // the program may have just removed it
		}
		heard = heard || fired
	}
	unix.Close(a.fd)
	a.places = nil
	return heard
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
