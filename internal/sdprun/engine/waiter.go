//go:build sdprun && linux

package main

import (
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// A waiter is a thread of the program. The shim gives it to another when that ends.
//
// It sleeps on its ear: an epoll set with an eventfd, and the bells that it holds. It says
// that it is asleep before it looks, and whoever changes a connection does so before waking it.
type waiter struct {
	shared *sharedWaiter
	nudge  int // the eventfd

	// The thread's own.
	arming bool
	round  uint64 // counts its armings
}

// A thread that has returned to C keeps one of Go's processors for some milliseconds, and
// another that finds none free waits for that. So each gets its own, beside these.
const (
	ownProcs = 2
	maxProcs = 256
)

var waiters struct {
	sync.Mutex
	all atomic.Pointer[[]*waiter]
}

func addWaiter(shared *sharedWaiter) {
	waiters.Lock()
	defer waiters.Unlock()
	var all []*waiter
	if old := waiters.all.Load(); old != nil {
		all = *old
	}
	setID(shared, len(all))
	setDescriptors(shared, -1, -1)
	all = append(all, &waiter{shared: shared})
	waiters.all.Store(&all)
	runtime.GOMAXPROCS(min(ownProcs+len(all), maxProcs))
}

// waiterOf begins a look. Without descriptors a waiter cannot be armed, and then the bytes
// that it misses come again by TCP.
func waiterOf(shared *sharedWaiter, arm bool) *waiter {
	w := (*waiters.all.Load())[shared.id]
	shared.hot = 0
	if w.arming = arm && (shared.ear >= 0 || w.open()); !w.arming {
		return w
	}
	if shared.rung {
		var edges [16]unix.EpollEvent
		_, _ = unix.EpollWait(int(shared.ear), edges[:], 0) // any that are left only end the sleep
		shared.rung = false
	}
	w.round++
	asleep(shared).Store(1)
	return w
}

func (w *waiter) open() bool {
	ear, err1 := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	nudge, err2 := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	signals, err3 := unix.Signalfd(-1, new(unix.Sigset_t), unix.SFD_CLOEXEC)
	if err1 != nil || err2 != nil || err3 != nil || listen(ear, nudge) != nil {
		for _, fd := range []int{ear, nudge, signals} {
			unix.Close(fd)
		}
		return false
	}
	w.nudge = nudge
	setDescriptors(w.shared, ear, signals)
	return true
}

func listen(ear, fd int) error {
	return unix.EpollCtl(ear, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET})
}

var one = []byte{1, 0, 0, 0, 0, 0, 0, 0}

func (w *waiter) wake() {
	if asleep(w.shared).Load() != 0 {
		_, _ = unix.Write(w.nudge, one) // the count cannot fill
	}
}

// A bell has one holder, so that a ring wakes one thread. It passes on while that is awake.
type bell struct {
	holder *waiter
	round  uint64 // the holder's, when it last asked for a ring
	works  bool
}

var bells = struct {
	sync.Mutex
	of map[shm.Bell]*bell
}{of: map[shm.Bell]*bell{}}

// arm sees to it that the link's next message wakes w.
func (w *waiter) arm(c *conn, leg *sdp.Leg, of link.Link) {
	l := of.(*shm.Link)
	bells.Lock()
	defer bells.Unlock()
	if bellOf(l.Bell()).take(w, l.Bell()) {
		l.ArmBell()
	} else {
		c.await(leg)
	}
}

// bellOf is for a caller that holds bells.
func bellOf(key shm.Bell) *bell {
	b := bells.of[key]
	if b == nil {
		b = new(bell)
		bells.of[key] = b
		// A ring would wake a thread of Go's as well.
		_ = unix.EpollCtl(int(descriptors.netpoll), unix.EPOLL_CTL_DEL, key.Descriptor(), nil)
		go key.OnEnd(func() {
			bells.Lock()
			defer bells.Unlock()
			delete(bells.of, key)
		})
	}
	return b
}

func (b *bell) take(w *waiter, key shm.Bell) bool {
	if b.holder != w {
		if b.holder != nil && asleep(b.holder.shared).Load() != 0 || listen(int(w.shared.ear), key.Descriptor()) != nil {
			return false
		}
		if b.holder != nil {
			_ = unix.EpollCtl(int(b.holder.shared.ear), unix.EPOLL_CTL_DEL, key.Descriptor(), nil) // it is there
		}
		b.holder, b.round = w, 0
	}
	if b.round != w.round {
		b.round, b.works = w.round, key.Expect()
	}
	return b.works
}
