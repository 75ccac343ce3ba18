package stream

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// recv is recv(2). Package unix's would allocate an address for each call.
func recv(fd uintptr, p []byte, flags int) (int, error) {
	n, _, errno := unix.Syscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(flags), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
