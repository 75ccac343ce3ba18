package host

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// HasCopy reports whether another descriptor of this process is known to be the same socket.
// It looks at them all.
func HasCopy(socket int) bool {
	var ours, other unix.Stat_t
	if unix.Fstat(socket, &ours) != nil {
		return false
	}
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		fd, err := strconv.Atoi(e.Name())
		if err == nil && fd != socket && unix.Fstat(fd, &other) == nil && other.Dev == ours.Dev && other.Ino == ours.Ino {
			return true
		}
	}
	return false
}
