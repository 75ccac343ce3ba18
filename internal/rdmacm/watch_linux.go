package rdmacm

import (
	"os"

	"golang.org/x/sys/unix"
)

// Watcher parks a goroutine in Go's netpoller on a descriptor of the libraries.
type Watcher struct {
	file *os.File // a duplicate, since the library closes its own
	done chan struct{}
}

// Watch makes fd non-blocking, and calls ready once at first and then each time
// that something new arrives on it.
func Watch(fd int, ready func()) (*Watcher, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	w := &Watcher{file: os.NewFile(uintptr(dup), "rdma"), done: make(chan struct{})}
	raw, _ := w.file.SyscallConn() // fails only for a nil file
	go func() {
		defer close(w.done)
		_ = raw.Read(func(uintptr) bool { // ends when the file is closed
			ready()
			return false
		})
	}()
	return w, nil
}

// Stop returns once ready has run for the last time.
func (w *Watcher) Stop() {
	w.file.Close()
	<-w.done
}
