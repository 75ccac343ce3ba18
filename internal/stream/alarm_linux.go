package stream

import (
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
	if len(sets) == 0 {
		return
	}
	inode := anchor.inode()
	fd, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		return
	}
	for _, set := range sets {
		entries, _ := host.EpollEntries(set) // the next look tries again
		for _, entry := range entries {
			p := place{set, entry}
			if p.Inode != inode || p.Event.Events&unix.EPOLLIN == 0 || p.isEdge() && !edge {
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
		entries, err := host.EpollEntries(p.set)
		fired, untouched := false, err != nil // an event too many does less harm than none
		for _, e := range entries {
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
