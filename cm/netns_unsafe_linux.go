package cm

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// namespace identifies a network namespace.
type namespace [24]byte

var namespacePath = []byte("/proc/thread-self/ns/net\x00")

// threadNamespace returns the calling thread's network namespace, which need not
// be the rest of the process's. A trunk's sockets keep their namespace alive, so
// its identity is not reused while we remember it.
func threadNamespace() (ns namespace, ok bool) {
	cwd := unix.AT_FDCWD
	_, _, errno := unix.RawSyscall6(unix.SYS_READLINKAT, uintptr(cwd), uintptr(unsafe.Pointer(&namespacePath[0])),
		uintptr(unsafe.Pointer(&ns)), uintptr(len(ns)), 0, 0)
	return ns, errno == 0
}
