package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"text/tabwriter"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link/rdma"
)

// work is a process's counts, by name.
type work map[string]float64

func (w work) minus(before work) work {
	for name, v := range before {
		w[name] -= v
	}
	return w
}

// tracepoints count system calls. On Soft-RoCE the provider rings the doorbell
// with write, and arms a completion queue with write or ioctl.
var tracepoints = map[string]string{
	"system calls":  "raw_syscalls/sys_enter",
	"  write":       "syscalls/sys_enter_write",
	"  sched_yield": "syscalls/sys_enter_sched_yield",
	"  futex":       "syscalls/sys_enter_futex",
	"  nanosleep":   "syscalls/sys_enter_nanosleep",
	"  epoll_pwait": "syscalls/sys_enter_epoll_pwait",
}

var workRows = []string{
	"messages sent", "cgo calls to post", "doorbells", "send completions", "receive completions",
	"cgo calls that found completions", "cgo calls that found none", "wake-ups", "allocations",
	"system calls", "  write", "  sched_yield", "  futex", "  nanosleep", "  epoll_pwait",
}

// meter holds a perf counter for each tracepoint and thread.
type meter map[string][]int

// newMeter leaves system calls out unless traced, since counting slows them, and
// also where tracefs cannot be read.
func newMeter(traced bool) meter {
	m := meter{}
	threads, _ := os.ReadDir("/proc/self/task")
	for name, point := range tracepoints {
		text, err := os.ReadFile("/sys/kernel/tracing/events/" + point + "/id")
		if err != nil || !traced {
			continue
		}
		id, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: unix.PERF_ATTR_SIZE_VER1, Config: id, Bits: unix.PerfBitInherit}
		for _, thread := range threads {
			tid, _ := strconv.Atoi(thread.Name())
			if fd, err := unix.PerfEventOpen(&attr, tid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC); err == nil {
				m[name] = append(m[name], fd)
			}
		}
	}
	return m
}

func (m meter) read() work {
	c := rdma.ReadCounters()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	w := work{
		"messages sent": float64(c.Messages), "cgo calls to post": float64(c.Posts), "doorbells": float64(c.Doorbells),
		"send completions": float64(c.SendCompletions), "receive completions": float64(c.RecvCompletions),
		"cgo calls that found completions": float64(c.Polls), "cgo calls that found none": float64(c.EmptyPolls),
		"wake-ups": float64(c.Wakeups), "allocations": float64(memory.Mallocs),
	}
	var count [8]byte
	for name, fds := range m {
		for _, fd := range fds {
			if _, err := unix.Read(fd, count[:]); err == nil {
				w[name] += float64(binary.NativeEndian.Uint64(count[:]))
			}
		}
	}
	return w
}

// countWork prints what each process does for one Write of the dialer's.
func countWork() error {
	// Holding the tracepoints keeps the kernel from patching its own code while
	// the workloads run, which can hang QEMU.
	newMeter(true)
	table := map[string]string{}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprint(w, "\nfor each Write: dialer / listener")
	for _, load := range workloads {
		fmt.Fprintf(w, "\t%s", load.Name)
		r, err := load.run(true)
		if err != nil {
			return fmt.Errorf("%s: %w", load.Name, err)
		}
		for _, name := range workRows {
			if _, ok := r.Dialer[name]; !ok {
				table[name] += "\tneeds tracefs"
				continue
			}
			n := float64(r.Ops)
			table[name] += fmt.Sprintf("\t%.3f / %.3f", r.Dialer[name]/n, r.Listener[name]/n)
		}
	}
	fmt.Fprintln(w)
	for _, name := range workRows {
		fmt.Fprintln(w, name+table[name])
	}
	return w.Flush()
}
