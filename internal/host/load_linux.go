package host

import (
	"bytes"
	"runtime"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// overload is how many runnable threads for each processor make a host overloaded.
	overload = 32

	// overloadLasts is how long that verdict stands. The count swings widely, as the
	// threads also queue for each other.
	overloadLasts = 10 * time.Second
)

var overloadedAt atomic.Pointer[time.Time]

// Overloaded reports whether so many threads have lately been runnable that each
// gets only a small share of a processor. Where the kernel does not tell, none have.
func Overloaded() bool {
	if at := overloadedAt.Load(); at != nil && time.Since(*at) < overloadLasts {
		return true
	}
	// Package os would cost several times as much, just when time is scarce.
	fd, err := unix.Open("/proc/loadavg", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	var text [128]byte
	n, _ := unix.Read(fd, text[:])
	if runnable(text[:max(n, 0)]) <= overload*runtime.NumCPU() {
		return false
	}
	overloadedAt.Store(new(time.Now()))
	return true
}

// runnable returns the number before the slash.
func runnable(loadavg []byte) int {
	before, _, _ := bytes.Cut(loadavg, []byte("/"))
	threads, _ := strconv.Atoi(string(before[bytes.LastIndexByte(before, ' ')+1:]))
	return threads
}
