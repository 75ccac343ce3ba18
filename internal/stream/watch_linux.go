package stream

import (
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A call that is blocked on a link does not see the anchor fail, nor the peer come
// back to it. One epoll set for the process watches the anchors of all legs, and
// exists only while there are any.
var watched struct {
	sync.Mutex // taken after Stream.mu
	file       *os.File
	fd         int
	handlers   map[int32]func()
	lastID     int32
}

// watch is an anchor's place in the set. Its methods are called under Stream.mu.
type watch struct{ id int32 }

// start has handler called, on a new goroutine, when the anchor fails or hangs up.
func (w *watch) start(anchor syscall.RawConn, handler func()) error {
	set := &watched
	set.Lock()
	defer set.Unlock()
	if set.file == nil {
		fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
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

// includeInput has the handler called for bytes and for a FIN too.
func (w *watch) includeInput(anchor syscall.RawConn) {
	watched.Lock()
	defer watched.Unlock()
	if w.id != 0 {
		_ = w.control(anchor, unix.EPOLL_CTL_MOD, unix.EPOLLIN|unix.EPOLLRDHUP) // it allocates nothing
	}
}

func (w *watch) stop(anchor syscall.RawConn) {
	watched.Lock()
	defer watched.Unlock()
	if w.id != 0 {
		_ = w.control(anchor, unix.EPOLL_CTL_DEL, 0) // closing the anchor does the same
		w.forget()
	}
}

func (w *watch) control(anchor syscall.RawConn, op int, events uint32) error {
	_, err := withoutWaiting(anchor, func(fd int) (int, error) {
		return 0, unix.EpollCtl(watched.fd, op, fd, &unix.EpollEvent{Events: events | unix.EPOLLET, Fd: w.id})
	})
	return os.NewSyscallError("epoll_ctl", err)
}

func (w *watch) forget() {
	set := &watched
	delete(set.handlers, w.id)
	if w.id = 0; len(set.handlers) == 0 {
		go set.file.Close() // which waits for dispatch, which may want the lock
		set.file, set.handlers = nil, nil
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
