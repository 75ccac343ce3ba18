package shm

import (
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/poller"
)

func (l *Link) watch(w link.Want) watch { return watch{w, l.received, l.tailSeen} }

func (l *Link) ready(w watch) bool {
	return w.want&link.Message != 0 && l.arrived(w.received) ||
		w.want&link.Room != 0 && l.peerReleased.Load() != w.tailSeen ||
		l.ended()
}

// PrepareSpin implements link.Link.
func (l *Link) PrepareSpin(w link.Want) bool {
	if !l.spinner.Begin() {
		return false
	}
	l.spinFor, l.flowing = l.watch(w), !l.spoke
	moved := l.sent + l.received
	if l.earning = moved - l.movedAtSpin; l.bulky {
		l.earning = 0
	}
	l.movedAtSpin, l.bulky = moved, false
	if l.awaited.Load() == nil {
		l.disarm()
	}
	return true
}

// streamPauses is about a microsecond.
const streamPauses = 32

// Spin implements link.Link.
func (l *Link) Spin() {
	next := l.in[l.spinFor.received%cellCount].first()
	if l.flowing {
		// Each look takes the cell from a writer that is about to fill it. Let a
		// stream get ahead, and read it in a batch.
		for range streamPauses {
			cpu.Pause()
		}
	}
	hit := l.spinner.Spin(func() bool {
		// Fetch the cell's second line beside the first, not after it.
		cpu.PrefetchRead(next)
		return l.ready(l.spinFor)
	})
	if hit {
		l.spinner.Earn(l.earning)
	}
}

// Persist implements link.Persister.
func (l *Link) Persist() bool { return l.spinner.Again() }

// Arm implements link.Link.
func (l *Link) Arm(w link.Want) bool {
	var bits uint32
	if w&link.Message != 0 {
		bits |= armMessage
	}
	if w&link.Room != 0 {
		bits |= armRoom
	}
	l.awaited.Store(&l.in[l.received%cellCount])
	if l.ours.armed.Load()&bits != bits {
		l.ours.armed.Or(bits)
	}
	if l.ready(l.watch(w)) {
		return false
	}
	l.trunk.entry.Expect()
	return true
}

// socket is a non-blocking descriptor in the runtime's poller.
type socket struct {
	fd   int // valid until file is closed
	file *os.File
	raw  syscall.RawConn
}

func newSocket(fd int) socket {
	file := os.NewFile(uintptr(fd), "sdpnet")
	raw, _ := file.SyscallConn() // fails only for a nil file
	return socket{fd, file, raw}
}

// ringsPerDrain is how many rings may lie unread in a socket. The netpoller is
// edge-triggered and needs no read, and each read would wake the peer's
// netpoller to say that it can write. A socket holds a few hundred.
const ringsPerDrain = 32

// bell is the direct bell. Its fields belong to the link that holds it.
type bell struct {
	socket
	holder atomic.Pointer[Link]
	rungFn func(uintptr) bool
	sleeps uint32
	broken bool
	denied atomic.Uint32 // sleeps that found it taken since it was last free
}

// evictAfter is how many others must want the bell before a holder that has
// stayed idle all the while gives it up.
const evictAfter = 16

// PrepareSleep implements link.Sleeper.
func (l *Link) PrepareSleep(w link.Want) bool {
	b := &l.trunk.bell
	if poller.Warm() {
		return false
	}
	if !b.holder.CompareAndSwap(nil, l) {
		if b.denied.Add(1) == evictAfter {
			b.wake()
		}
		return false
	}
	if b.broken || b.denied.Swap(0) >= evictAfter {
		b.holder.Store(nil)
		return false
	}
	if l.awaited.Load() == nil {
		l.disarm()
	}
	l.sleepFor = l.watch(w)
	l.ours.armed.Or(armDirect)
	return true
}

// Sleep implements link.Sleeper.
func (l *Link) Sleep() {
	b := &l.trunk.bell
	err := b.raw.Read(b.rungFn)
	if l.ours.armed.Load()&armDirect != 0 {
		l.ours.armed.And(^uint32(armDirect))
	} else {
		poller.Woken()
	}
	if err != nil {
		b.broken = b.file.SetReadDeadline(time.Time{}) != nil || !os.IsTimeout(err)
	}
	if b.sleeps++; b.sleeps%ringsPerDrain == 0 {
		b.drain()
	}
	b.holder.Store(nil)
}

// drain reads the rings, unless a descriptor came with them. Dropping that could
// block the caller's Read past any deadline, so the bell is given up instead.
func (b *bell) drain() {
	var rings [2 * ringsPerDrain]byte
	n, _, flags, _, err := unix.Recvmsg(b.fd, rings[:], nil, unix.MSG_DONTWAIT|unix.MSG_PEEK)
	switch {
	case err != nil:
	case flags&unix.MSG_CTRUNC != 0:
		b.broken = true
	default:
		_, _, _ = unix.Recvfrom(b.fd, rings[:n], unix.MSG_DONTWAIT)
	}
}

func (b *bell) rung(uintptr) bool {
	l := b.holder.Load()
	return l.ours.armed.Load()&armDirect == 0 || l.ready(l.sleepFor)
}

// Wake implements link.Sleeper.
func (l *Link) Wake() {
	if b := &l.trunk.bell; b.holder.Load() == l {
		b.wake()
	}
}

// wake ends the current Sleep, or if that has just ended, the next one.
func (b *bell) wake() { _ = b.file.SetReadDeadline(time.Unix(1, 0)) }
