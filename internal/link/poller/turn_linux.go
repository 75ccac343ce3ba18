package poller

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// soleTurn is the time between turns when the program has one processor.
	soleTurn = 25 * time.Microsecond
	// pollerTurn is the time between the poller's turns when it has more.
	pollerTurn = time.Millisecond
)

// netTurn gives the rest of the program its turn. Go's scheduler polls the
// network only when it has nothing to run, or every 10 ms, so a goroutine that
// merely calls Gosched starves TCP connections. Parking on a descriptor that is
// already ready makes the scheduler run everything else and then poll.
var netTurn turn

type turn struct {
	last atomic.Int64

	mu     sync.Mutex // held by the goroutine taking the turn
	users  atomic.Int32
	file   *os.File // an eventfd, while there are users
	raw    syscall.RawConn
	rung   bool
	ringFn func(uintptr) bool
}

func (n *turn) retain() { n.users.Add(1) }

func (n *turn) release() {
	if n.users.Add(-1) > 0 {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.file != nil {
		n.file.Close()
		n.file, n.raw = nil, nil
	}
}

// takeIfDue takes a turn if the last was longer ago than every, or than
// soleTurn with one processor. It reports whether it did.
func (n *turn) takeIfDue(t, every time.Duration) bool {
	if procs.Load() == 1 {
		every = soleTurn
	}
	if t-time.Duration(n.last.Load()) < every || !n.mu.TryLock() {
		return false
	}
	defer n.mu.Unlock()
	refreshProcs()
	n.rung = false
	taken := (n.raw != nil || n.open()) && n.raw.Read(n.ringFn) == nil
	n.last.Store(int64(now()))
	noteUnwatched()
	return taken
}

func (n *turn) open() bool {
	if n.users.Load() == 0 {
		return false
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return false
	}
	n.file = os.NewFile(uintptr(fd), "eventfd")
	n.raw, _ = n.file.SyscallConn() // fails only for a nil file
	n.ringFn = n.ring
	return true
}

// ring makes the descriptor ready and asks to wait for it, once. The netpoller
// is edge-triggered, so the counter never has to be read.
func (n *turn) ring(fd uintptr) bool {
	if n.rung {
		return true
	}
	n.rung = true
	one := uint64(1)
	_, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), 8)
	return errno != 0
}

// YieldThread lets another thread have the core, and keeps the Go scheduler out of that.
func YieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// threadSwitches counts the times that this thread has lost its processor.
func threadSwitches() int64 {
	var r unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_THREAD, &r)
	return int64(r.Nivcsw) //nolint:unconvert // it has 32 bits on some systems
}
