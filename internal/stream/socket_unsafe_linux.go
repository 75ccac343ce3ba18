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

// hasTaken is socket's, in one system call that leaves the scheduler alone.
func hasTaken(fd int, n uint64) bool {
	var info unix.TCPInfo
	size := uint32(unix.SizeofTCPInfo)
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	open := info.State == unix.BPF_TCP_ESTABLISHED || info.State == unix.BPF_TCP_CLOSE_WAIT
	return errno == 0 && open && info.Bytes_sent-info.Bytes_retrans+uint64(info.Notsent_bytes) == n
}
