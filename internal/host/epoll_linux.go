package host

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

var errManyDescriptors = errors.New("the process has too many descriptors to look at now")

// EpollSetsWithout returns this process's epoll sets that do not hold member, which must be
// one itself. It adds member to each for a moment, where it can give no event.
// It fails if the process has as many descriptors as limit, unless that is zero.
func EpollSetsWithout(member, limit int) (sets []int, err error) {
	folder, err := os.Open("/proc/self/fd")
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(limit)
	if len(names) == limit {
		return nil, cmp.Or(err, errManyDescriptors)
	}
	for _, name := range names {
		fd, _ := strconv.Atoi(name)
		switch err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, member, &unix.EpollEvent{}); {
		case err == nil:
			_ = unix.EpollCtl(fd, unix.EPOLL_CTL_DEL, member, nil) // unless the set has just been closed
			sets = append(sets, fd)
		case !errors.Is(err, unix.EBADF) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EEXIST):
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

// EpollEntries returns what a set holds now, which is nothing if it has been closed.
func EpollEntries(set int) (entries []EpollEntry, err error) {
	info, err := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(set))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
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
	return entries, err
}
