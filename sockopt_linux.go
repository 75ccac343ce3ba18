package sdpnet

import (
	"cmp"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// steered reports whether a socket is bound to a device or marked, or may be.
func steered(raw syscall.RawConn) bool {
	is := true
	_ = raw.Control(func(fd uintptr) {
		device, err1 := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		mark, err2 := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK)
		is = err1 != nil || err2 != nil || device != "" || mark != 0
	})
	return is
}

// v6only reports whether a socket is IPv6 and serves no IPv4.
func v6only(raw syscall.RawConn) bool {
	only := 0
	_ = raw.Control(func(fd uintptr) {
		only, _ = unix.GetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
	})
	return only == 1
}

// keepNonBlocking replaces a file from package net with one whose Fd method
// leaves the mode alone. All copies of a socket share that mode, and an accept
// that blocks in the kernel cannot be called off.
func keepNonBlocking(f *os.File) (*os.File, error) {
	defer f.Close()
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	ctlErr := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := cmp.Or(ctlErr, os.NewSyscallError("fcntl", err)); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(copied), f.Name()), nil
}
