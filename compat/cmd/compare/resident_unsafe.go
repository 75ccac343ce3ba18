//go:build linux

package main

import (
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// residentSharedMemory returns the bytes of memory behind the memfds that this
// process maps. mincore also counts the pages that only the peer has touched,
// and those that were unmapped but not freed, which RSS leaves out.
func residentSharedMemory() (int, error) {
	mappings, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return 0, err
	}
	pageSize := uintptr(os.Getpagesize())
	pages := map[[2]uint64]bool{} // by inode and index, as a page may be mapped twice
	for line := range strings.Lines(string(mappings)) {
		if !strings.Contains(line, "/memfd:") {
			continue
		}
		var (
			start, end          uintptr
			offset, inode       uint64
			permissions, device string
		)
		if _, err := fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &permissions, &offset, &device, &inode); err != nil {
			return 0, fmt.Errorf("reading the mapping %q: %w", line, err)
		}
		resident := make([]byte, (end-start)/pageSize)
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, start, end-start, uintptr(unsafe.Pointer(&resident[0]))); errno != 0 {
			return 0, os.NewSyscallError("mincore", errno)
		}
		for i, flags := range resident {
			if flags&1 != 0 {
				pages[[2]uint64{inode, offset/uint64(pageSize) + uint64(i)}] = true
			}
		}
	}
	return len(pages) * int(pageSize), nil
}
