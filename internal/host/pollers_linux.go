package host

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// The C library still makes these calls on amd64. Newer processors do not have them.
const (
	oldPoll   = 7
	oldSelect = 23
)

// maxSelected bounds a count that select accepts, however large it is.
const maxSelected = 1 << 20

// A Poller is a thread of this process that waits in poll or select for a descriptor's input.
type Poller struct{ Thread, FD int }

// Pollers returns those of sockets, by inode. One whose call is just ending may be wrong.
func Pollers() (map[uint64][]Poller, error) {
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	threads, err := filepath.Glob("/proc/self/task/*/syscall")
	old := runtime.GOARCH == "amd64"
	found := map[uint64][]Poller{}
	for _, thread := range threads {
		id, _ := strconv.Atoi(filepath.Base(filepath.Dir(thread)))
		add := func(fd int) {
			if inode := SocketInode(fd); inode != 0 {
				found[inode] = append(found[inode], Poller{id, fd})
			}
		}
		var call int
		var first, second uint64
		text, _ := os.ReadFile(thread) // the thread may have ended
		if _, err := fmt.Sscanf(string(text), "%d 0x%x 0x%x", &call, &first, &second); err != nil {
			continue
		}
		switch {
		case call == unix.SYS_PPOLL, old && call == oldPoll:
			list := make([]unix.PollFd, uint32(second))
			_ = binary.Read(io.NewSectionReader(memory, int64(first), int64(binary.Size(list))), binary.NativeEndian, list) // or it stays empty
			for _, p := range list {
				if p.Events&unix.POLLIN != 0 {
					add(int(p.Fd))
				}
			}
		case call == unix.SYS_PSELECT6, old && call == oldSelect:
			set := make([]byte, (min(uint32(first), maxSelected)+7)/8)
			_, _ = memory.ReadAt(set, int64(second)) // a null set stays empty
			for fd := range 8 * len(set) {
				if set[fd/8]>>(fd%8)&1 != 0 {
					add(fd)
				}
			}
		}
	}
	return found, err
}

// feignFor is how long a poller has to see a stand-in.
const feignFor = 5 * time.Millisecond

// FeignInput ends the calls of the pollers that wait on fd as if it had input. The kernel looks
// a number up again whenever such a call is woken. So for feignFor the number stands for a directory,
// which always polls as ready and on which nothing can be read or written. The caller must keep fd open.
func FeignInput(fd int) error {
	all, err := Pollers()
	pollers := slices.DeleteFunc(all[SocketInode(fd)], func(p Poller) bool { return p.FD != fd })
	if len(pollers) == 0 {
		return err
	}
	standIn, err := unix.Open("/proc/self", unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(standIn)
	kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(kept)
	flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0) // it is open
	if err := unix.Dup3(standIn, fd, unix.O_CLOEXEC); err != nil {
		return err
	}
	for _, p := range pollers {
		_ = unix.Tgkill(os.Getpid(), p.Thread, unix.SIGURG) // the runtime's own signal, which any thread may get
	}
	time.Sleep(feignFor)
	return unix.Dup3(kept, fd, flags&unix.FD_CLOEXEC*unix.O_CLOEXEC)
}
