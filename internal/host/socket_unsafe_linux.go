package host

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Dissolve ends a TCP socket's connection and keeps the socket, by connecting it
// to AF_UNSPEC, for which package unix has no address type.
func Dissolve(fd uintptr) {
	var unspec unix.RawSockaddr
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&unspec)), unsafe.Sizeof(unspec))
}
