package rdmacm

import (
	"os"

	"golang.org/x/sys/unix"
)

// Watcher parks a goroutine in Go's netpoller on a descriptor.
type Watcher struct {
	file *os.File
	done chan struct{}
}

// Watch makes fd non-blocking, and calls ready once at first and then each time
// that something new arrives on it.
func Watch(fd int, ready func()) (*Watcher, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) // the library closes its own
	if err != nil {
		return nil, err
	}
	return watchOwn(dup, ready), nil
}

// watchOwn is Watch for a non-blocking descriptor that Stop is to close.
func watchOwn(fd int, ready func()) *Watcher {
	w := &Watcher{file: os.NewFile(uintptr(fd), "rdma"), done: make(chan struct{})}
	raw, _ := w.file.SyscallConn() // fails only for a nil file
	go func() {
		defer close(w.done)
		_ = raw.Read(func(uintptr) bool { // ends when the file is closed
			ready()
			return false
		})
	}()
	return w
}

// Stop returns once ready has run for the last time. It may be called again.
func (w *Watcher) Stop() {
	w.file.Close()
	<-w.done
}
