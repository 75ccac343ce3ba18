package host

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

// The C library still makes these calls on amd64. Newer processors do not have them.
const (
	oldPoll   = 7
	oldSelect = 23
)

// maxSelected bounds a count that select accepts, however large it is.
const maxSelected = 1 << 20

// PolledForInput returns the descriptors whose input this process's threads are waiting for
// in poll or select. One whose call is just ending may give wrong ones.
func PolledForInput() (fds []int, err error) {
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	threads, err := filepath.Glob("/proc/self/task/*/syscall")
	old := runtime.GOARCH == "amd64"
	for _, thread := range threads {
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
					fds = append(fds, int(p.Fd))
				}
			}
		case call == unix.SYS_PSELECT6, old && call == oldSelect:
			set := make([]byte, (min(uint32(first), maxSelected)+7)/8)
			_, _ = memory.ReadAt(set, int64(second)) // a null set stays empty
			for fd := range 8 * len(set) {
				if set[fd/8]>>(fd%8)&1 != 0 {
					fds = append(fds, fd)
				}
			}
		}
	}
	return fds, err
}
