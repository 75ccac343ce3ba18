package physreg

import (
	"math"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Limit returns how many bytes the process may pin: RLIMIT_MEMLOCK, or
// math.MaxInt64 if it has no limit or is exempt.
func Limit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 || exempt() {
		return math.MaxInt64
	}
	return int64(limit.Cur)
}

// exempt reports whether we have CAP_IPC_LOCK where it counts.
func exempt() bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	return unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && initialUserNamespace()
}

// In doubt this says yes, which leaves the verdict to the kernel.
var initialUserNamespace = sync.OnceValue(func() bool {
	ids, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295"
})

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
