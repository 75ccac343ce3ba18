package physreg

import (
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// Limit returns how many bytes the process may pin: RLIMIT_MEMLOCK, or
// math.MaxInt64 if it has no limit or is exempt.
func Limit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 || host.MayLockAnything() {
		return math.MaxInt64
	}
	return int64(limit.Cur)
}

// heapReserve is the address space that arenas leave to Go, which ends the process
// if it cannot map more heap or start a thread.
const heapReserve = 256 << 20

func mayMap(size int) bool { return host.AddressSpaceLeft()-int64(size) >= heapReserve }

func mapPages(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// On older kernels, copy-on-write after a fork would part us from the pinned pages.
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil {
		unmapPages(mem)
		return nil, os.NewSyscallError("madvise", err)
	}
	return mem, nil
}

func unmapPages(mem []byte) { _ = unix.Munmap(mem) }
