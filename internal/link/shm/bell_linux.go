package shm

import (
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link"
)

// bell is the direct bell. Its fields belong to the link that holds it.
type bell struct {
	*socket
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
	// A goroutine that sleeps on the bell can take no part in a relay.
	if l.entry.Warm() || l.slot.block.lane.relaying.Load() {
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
	if l.awaited.Load() == 0 {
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
		l.entry.Woken()
	}
	if err != nil {
		b.broken = b.file.SetReadDeadline(time.Time{}) != nil || !os.IsTimeout(err)
	}
	if b.sleeps++; b.sleeps%b.ringsPerDrain == 0 {
		b.drain()
	}
	b.holder.Store(nil)
}

// drain reads the rings, unless a descriptor came with them. Dropping that could
// block the caller's Read past any deadline, so the bell is given up instead.
func (b *bell) drain() {
	var rings [2 * maxRingsPerDrain]byte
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

// The values of trunkSide.muffled.
const (
	ringOnce = 1
	rungOnce = 2
)

func (s *trunkSide) wantsRing() bool {
	m := s.muffled.Load()
	return m == 0 || m == ringOnce && s.muffled.CompareAndSwap(ringOnce, rungOnce)
}
