package stream

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// A call that is blocked on a link does not see the anchor fail, nor the peer come
// back to it. One epoll set for the process watches the anchors of the streams
// that have had a link, and exists only while there are any.
var watched struct {
	sync.Mutex // taken after Stream.mu
	file       *os.File
	fd         int
	handlers   map[int32]func()
	lastID     int32
	ending     bool // a timer is about to call endUnusedSet
}

// watch is an anchor's place in the set. Its methods are called under Stream.mu.
type watch struct {
	id     int32
	events uint32
}

// start has handler called, on a new goroutine, when the anchor fails or hangs up.
func (w *watch) start(anchor socket, handler func()) error {
	if w.id != 0 {
		return nil
	}
	set := &watched
	set.Lock()
	defer set.Unlock()
	if set.file == nil {
		fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
		}
		if err := keepSubstitutes(); err != nil {
			unix.Close(fd)
			return err
		}
		_ = unix.SetNonblock(fd, true) // which has package os give it to the runtime's poller
		set.file, set.fd, set.handlers = os.NewFile(uintptr(fd), "epoll"), fd, map[int32]func(){}
		go dispatch(set.file)
	}
	for w.id == 0 || set.handlers[w.id] != nil {
		set.lastID++
		w.id = set.lastID
	}
	set.handlers[w.id] = handler
	err := w.control(anchor, unix.EPOLL_CTL_ADD, 0)
	if err != nil {
		w.forget()
	}
	return err
}

// want has the handler called for bytes and a FIN, and for room, as well.
func (w *watch) want(anchor socket, input, room bool) {
	var events uint32
	if input {
		events |= unix.EPOLLIN | unix.EPOLLRDHUP
	}
	if room {
		events |= unix.EPOLLOUT
	}
	if w.id != 0 && events != w.events {
		w.events = events
		_ = w.control(anchor, unix.EPOLL_CTL_MOD, events) // it allocates nothing, and our place keeps the set open
	}
}

func (w *watch) stop(anchor socket) {
	if w.id == 0 {
		return
	}
	_ = w.control(anchor, unix.EPOLL_CTL_DEL, 0) // closing the anchor does the same, unless it has a copy
	watched.Lock()
	defer watched.Unlock()
	w.forget()
}

func (w *watch) control(anchor socket, op int, events uint32) error {
	_, err := anchor.call(func(fd int) (int, error) {
		return 0, unix.EpollCtl(watched.fd, op, fd, &unix.EpollEvent{Events: events | unix.EPOLLET, Fd: w.id})
	})
	return os.NewSyscallError("epoll_ctl", err)
}

// programsDescriptors leaves out our epoll set and the runtime's, which holds ours.
func programsDescriptors(limit int) (found host.Descriptors, err error) {
	ours := watchedSet()
	raw, err := ours.SyscallConn()
	if err != nil {
		return found, err
	}
	if raw.Control(func(fd uintptr) { found, err = host.ListDescriptors(int(fd), limit) }) != nil || watchedSet() != ours {
		return found, os.ErrClosed
	}
	return found, err
}

func watchedSet() *os.File {
	watched.Lock()
	defer watched.Unlock()
	return watched.file
}

// setLinger is how long the set outlasts its last anchor, so that connections which follow
// each other do not each make one.
const setLinger = 50 * time.Millisecond

func (w *watch) forget() {
	set := &watched
	delete(set.handlers, w.id)
	if w.id = 0; len(set.handlers) == 0 && !set.ending {
		set.ending = true
		time.AfterFunc(setLinger, endUnusedSet)
	}
}

func endUnusedSet() {
	set := &watched
	set.Lock()
	defer set.Unlock()
	if set.ending = false; len(set.handlers) == 0 {
		go set.file.Close() // which waits for dispatch, which may want the lock
		set.file, set.handlers = nil, nil
		dropSubstitutes()
	}
}

func dispatch(file *os.File) {
	raw, _ := file.SyscallConn() // fails only for a nil file
	var events [64]unix.EpollEvent
	_ = raw.Read(func(fd uintptr) bool { // ends when the file is closed
		for {
			n, err := unix.EpollWait(int(fd), events[:], 0)
			if n == 0 || err != nil && err != unix.EINTR { //nolint:errorlint // a bare errno
				return false
			}
			watched.Lock()
			for _, e := range events[:max(n, 0)] {
				if handler := watched.handlers[e.Fd]; handler != nil {
					go handler()
				}
			}
			watched.Unlock()
		}
	})
}
