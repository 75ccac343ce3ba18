package host

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Memory is what limits this process's memory.
type Memory struct {
	// Bytes is the least of the machine's memory, the limits of the process's
	// cgroups, GOMEMLIMIT, RLIMIT_DATA, and what RLIMIT_AS leaves.
	Bytes int64
	// Mappings is vm.max_map_count.
	Mappings int64

	cgroup int64
	readAt time.Time
}

var lastMemory atomic.Pointer[Memory]

// MemoryLimits returns the limits as they were at most a second ago. A limit
// whose file cannot be read just now keeps its last value.
func MemoryLimits() Memory {
	m := Memory{Mappings: math.MaxInt64, cgroup: math.MaxInt64}
	if last := lastMemory.Load(); last != nil {
		// The age is negative across the edge of a synctest bubble.
		if m = *last; time.Since(m.readAt).Abs() < time.Second {
			return m
		}
	}
	root := os.DirFS("/")
	if n, err := cgroupMemory(root); err == nil {
		m.cgroup = n
	}
	if n, err := readNumber(root, "proc/sys/vm/max_map_count"); err == nil {
		m.Mappings = n
	}
	m.Bytes = min(m.cgroup, debug.SetMemoryLimit(-1), softLimit(unix.RLIMIT_DATA), AddressSpaceLeft())
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		m.Bytes = min(m.Bytes, int64(machine.Totalram)*int64(machine.Unit))
	}
	m.readAt = time.Now()
	fresh := m
	lastMemory.Store(&fresh)
	return m
}

// AddressSpaceLeft returns how many more bytes RLIMIT_AS lets the process map.
// Under a limit, a process that cannot tell its own size has none left.
func AddressSpaceLeft() int64 {
	limit := softLimit(unix.RLIMIT_AS)
	if limit == math.MaxInt64 {
		return limit
	}
	pages, err := readNumber(os.DirFS("/"), "proc/self/statm")
	if err != nil {
		return 0
	}
	return max(limit-pages*int64(os.Getpagesize()), 0)
}

func softLimit(resource int) int64 {
	var r unix.Rlimit
	if unix.Getrlimit(resource, &r) != nil {
		return math.MaxInt64
	}
	return int64(min(r.Cur, math.MaxInt64))
}

// cgroupMemory returns the lowest limit of the process's cgroups and their
// ancestors. A container sees its own cgroup at the root of the mount.
func cgroupMemory(root fs.FS) (int64, error) {
	table, err := fs.ReadFile(root, "proc/self/cgroup")
	if err != nil {
		return 0, err
	}
	least := int64(math.MaxInt64)
	for line := range strings.Lines(string(table)) {
		_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
		controllers, dir, _ := strings.Cut(line, ":")
		mount, files := "sys/fs/cgroup", []string{"memory.max", "memory.high"}
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			mount, files = "sys/fs/cgroup/memory", []string{"memory.limit_in_bytes"}
		} else if controllers != "" {
			continue
		}
		for dir = path.Join("/", dir); ; dir = path.Dir(dir) {
			for _, file := range files {
				n, err := readNumber(root, path.Join(mount, dir, file))
				if err == nil {
					least = min(least, n)
				} else if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) {
					return 0, err
				}
			}
			if dir == "/" {
				break
			}
		}
	}
	return least, nil
}

// readNumber parses the first word of a file.
func readNumber(root fs.FS, name string) (int64, error) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return 0, err
	}
	word, _, _ := strings.Cut(strings.TrimSpace(string(text)), " ")
	return strconv.ParseInt(word, 10, 64)
}
