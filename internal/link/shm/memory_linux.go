package shm

import (
	"math/bits"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// This file keeps shared memory within the limits of the process. Whatever would
// bring it near one is refused, because Go ends a program whose heap cannot grow.

const (
	// minRing is the part of its bulk ring that a link may always use.
	minRing = 16 << 10

	// linkMemory is what a link can take outside any budget: minRing, its cells,
	// and its state on the heap. A segment's header and records take less.
	linkMemory = minRing + cellCount*cellSize + 8<<10

	// fewLinks fit under any limit that a Go program can run under, so the limits
	// are not even read for them.
	fewLinks = 64

	// maxMapped keeps segments from using up a 32-bit address space. There it is
	// about 1 GiB.
	maxMapped = 24 << (bits.UintSize / 64 * 20)

	// heapReserve is the address space that is left to the heap and the threads
	// in any case. The heap grows by 64 MiB at a time.
	heapReserve = 256 << 20
)

var (
	admitted  atomic.Int64 // links and segments
	mapped    atomic.Int64 // segments
	ringBytes atomic.Int64 // what all bulk rings have beyond minRing

	// Tests replace these.
	memoryLimits = host.MemoryLimits
	ringBudget   = config.Budget
)

// admitLink reports whether there is memory for one more link. Together they may
// take half of the process's limit. If so, releaseLink must follow.
func admitLink() bool {
	if n := admitted.Add(1); n > fewLinks && n*linkMemory > memoryLimits().Bytes/2 {
		releaseLink()
		return false
	}
	return true
}

func releaseLink() { admitted.Add(-1) }

// admitSegment reports whether one more segment may be mapped. Segments may take
// a quarter of the mappings, and a quarter of the address space that the rest of
// the program leaves. If so, releaseSegment must follow.
func admitSegment() bool {
	if !admitLink() {
		return false
	}
	n := mapped.Add(1)
	left := host.AddressSpaceLeft() - int64(wholeSegment)
	if n > maxMapped || n > 1 && n > memoryLimits().Mappings/4 || left < max(3*n*int64(wholeSegment), heapReserve) {
		releaseSegment()
		return false
	}
	return true
}

func releaseSegment() {
	mapped.Add(-1)
	releaseLink()
}
