package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DescriptorNumbers returns a number that is above all of this process's descriptors.
func DescriptorNumbers() (n int, err error) {
	status, err := os.ReadFile("/proc/self/status")
	if err == nil {
		_, rest, _ := strings.Cut(string(status), "\nFDSize:")
		_, err = fmt.Sscan(rest, &n)
	}
	return n, err
}

// EpollSetsWithout returns the epoll sets below limit that do not hold member, which must be
// one itself. It adds member to each for a moment, where it can give no event.
func EpollSetsWithout(member, limit int) (sets []int) {
	for fd := range limit {
		switch err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, member, &unix.EpollEvent{}); {
		case err == nil:
			_ = unix.EpollCtl(fd, unix.EPOLL_CTL_DEL, member, nil) // unless the set has just been closed
			sets = append(sets, fd)
		case !errors.Is(err, unix.EBADF) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EEXIST):
			sets = append(sets, fd)
		}
	}
	return sets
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
