package host

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// EpollSets returns the descriptors of this process's epoll sets. It looks at them all.
func EpollSets() (sets []int, err error) {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); target == "anon_inode:[eventpoll]" {
			fd, _ := strconv.Atoi(e.Name())
			sets = append(sets, fd)
		}
	}
	return sets, err
}

// An EpollEntry is a file's place in an epoll set.
type EpollEntry struct {
	FD    int // by which it was added
	Inode uint64
	Event unix.EpollEvent
}

// EpollEntries returns what a set holds now.
func EpollEntries(set int) (entries []EpollEntry) {
	info, _ := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(set))
	for line := range strings.Lines(string(info)) {
		var e EpollEntry
		var data, position uint64
		if _, err := fmt.Sscanf(line, "tfd: %d events: %x data: %x pos:%d ino:%x", &e.FD, &e.Event.Events, &data, &position, &e.Inode); err == nil {
			var b [8]byte
			binary.NativeEndian.PutUint64(b[:], data)
			e.Event.Fd, e.Event.Pad = int32(binary.NativeEndian.Uint32(b[:])), int32(binary.NativeEndian.Uint32(b[4:]))
			entries = append(entries, e)
		}
	}
	return entries
}

// MayBePolling reports false if no thread of this process is asleep in poll or select.
func MayBePolling() bool {
	threads, _ := filepath.Glob("/proc/self/task/*/wchan")
	told := false
	for _, thread := range threads {
		function, _ := os.ReadFile(thread)
		switch name, _, _ := strings.Cut(string(function), "."); name {
		case "poll_schedule_timeout", "do_poll", "do_sys_poll", "do_select":
			return true
		case "", "0":
		default:
			told = true
		}
	}
	return !told
}
