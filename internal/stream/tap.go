package stream

import (
	"reflect"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/sdp"
)

// A Tap is how package syscall, in a program that sdpgo has built, tells us what a
// callback of RawRead does with its substitute. A callback that is seen to call only
// syscall.Read is from then on given an empty substitute, and that call is served from
// the link. If it ever does anything else, it finds that no bytes have come yet, what
// it writes is passed on as usual, and it gets a full substitute again.
//
// cmd/sdpgo/_syscall declares the same type.
type Tap = struct {
	Claimed     atomic.Bool // the other fields are the claimant's
	Read, Other bool        // syscall.Read, or another system call, was given the descriptor
	Key         uintptr     // the descriptor plus 1, or 0

	// Source, unless it is nil, serves syscall.Read. It must not keep use, which lies
	// on the caller's stack.
	Source interface {
		TryDrain(use func([]byte) int) int
	}

	Padding [32]byte // to a cache line
}

// Taps has a descriptor's tap at the index of its low byte.
var Taps [256]Tap

// callTapped calls f with fd, and serves its Reads from leg unless that is nil. It does
// nothing and returns false if another descriptor has the tap.
func callTapped(fd int, leg *sdp.Leg, f func(fd uintptr) bool) (o outcome, called bool) {
	tap := &Taps[uint8(fd)]
	if !tap.Claimed.CompareAndSwap(false, true) {
		return o, false
	}
	defer func() {
		tap.Key, tap.Source = 0, nil
		tap.Claimed.Store(false)
	}()
	if leg != nil {
		tap.Source = leg
	}
	tap.Read, tap.Other, tap.Key = false, false, uintptr(fd)+1
	o.done = f(uintptr(fd))
	o.onlyRead = tap.Read && !tap.Other
	return o, true
}

// codeOf is the same for every closure of one function literal.
func codeOf(f func(fd uintptr) bool) uintptr { return reflect.ValueOf(f).Pointer() }

// serveRawRead is RawRead for a callback that only reads, for as long as the direction is
// settled on a link. It reports whether f is done. The caller holds rmu.
func (s *Stream) serveRawRead(f func(fd uintptr) bool) (done bool) {
	for code := codeOf(f); s.in.onlyReads == code; {
		leg := s.readFrom.Load()
		if leg == nil || leg.CheckRead() != nil {
			return false
		}
		o, called := offerLink(leg, f)
		if !called {
			return false
		}
		if s.follow(o, f); o.done || !o.onlyRead || leg.Await() != nil {
			return o.done
		}
	}
	return false
}
