// Sdpgo adds this file to package syscall, whose own Read it calls plain_Read.

package syscall

import (
	"internal/abi"
	"sync/atomic"
	"unsafe"
)

// sdpgoTap is stream.Tap, which says what the fields mean.
type sdpgoTap = struct {
	Claimed     atomic.Bool
	Read, Other bool
	Key         uintptr
	Source      interface {
		TryDrain(use func([]byte) int) int
	}
	Padding [32]byte
}

// SdpgoTaps is set once, in a program that has package net.
var SdpgoTaps *[256]sdpgoTap

// sdpgoTapOn looks at a tap that another goroutine may own. Only the owner can have its key.
//
//go:norace
//go:noinline
func sdpgoTapOn(fd int) *sdpgoTap {
	if taps := SdpgoTaps; taps != nil && fd >= 0 && taps[uint8(fd)].Key == uintptr(fd)+1 {
		return &taps[uint8(fd)]
	}
	return nil
}

func Read(fd int, p []byte) (n int, err error) {
	tap := sdpgoTapOn(fd)
	if tap == nil || len(p) == 0 {
		return plain_Read(fd, p)
	}
	tap.Read = true
	if tap.Source == nil {
		other := tap.Other
		n, err = plain_Read(fd, p)
		tap.Other = other
		return n, err
	}
	take := func(b []byte) int {
		taken := copy(p[n:], b)
		n += taken
		return taken
	}
	// TryDrain only calls take. If the compiler thought that it might keep it, the buffer
	// of every Read in the program would move to the heap.
	hidden := *(*func([]byte) int)(abi.NoEscape(unsafe.Pointer(&take)))
	for n < len(p) && tap.Source.TryDrain(hidden) > 0 {
	}
	if n == 0 {
		return -1, EAGAIN
	}
	return n, nil
}
