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

// Descriptors is what a look at all of a process's has found.
type Descriptors struct {
	EpollSets []int
	Copied    map[uint64]bool // the inodes of sockets that have more than one
}

// ListDescriptors leaves out the epoll sets that hold member, which must be one itself. It adds
// member to each for a moment, where it can give no event.
// It fails if the process has as many descriptors as limit, unless that is zero.
func ListDescriptors(member, limit int) (found Descriptors, err error) {
	folder, err := os.Open("/proc/self/fd")
	if err != nil {
		return found, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(limit)
	if len(names) == limit {
		return found, cmp.Or(err, errManyDescriptors)
	}
	sockets := make(map[uint64]bool, len(names))
	found.Copied = map[uint64]bool{}
	for _, name := range names {
		fd, _ := strconv.Atoi(name)
		if inode := SocketInode(fd); sockets[inode] {
			found.Copied[inode] = true
		} else if inode != 0 {
			sockets[inode] = true
		} else if isSetWithout(fd, member) {
			found.EpollSets = append(found.EpollSets, fd)
		}
	}
	return found, err
}

// SocketInode is zero unless fd is a socket. It asks no other file, whose server may be slow.
func SocketInode(fd int) uint64 {
	var file unix.Stat_t
	if _, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err == nil {
		_ = unix.Fstat(fd, &file) // which leaves a zero
	}
	return file.Ino
}

func isSetWithout(fd, member int) bool {
	err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, member, &unix.EpollEvent{})
	if err == nil {
		_ = unix.EpollCtl(fd, unix.EPOLL_CTL_DEL, member, nil) // unless the set has just been closed
	}
	return !errors.Is(err, unix.EBADF) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EEXIST)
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
