package shm

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	wholeSegment = int(unsafe.Sizeof(segment{}))
	memfdFlags   = unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	sizeSeals    = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
)

var errNearLimit = fmt.Errorf("too near a limit on this process's memory: %w", unix.ENOMEM)

// newSegment makes and maps a segment. The caller closes the descriptor.
func newSegment() (*segment, int, error) {
	if err := checkMemfd(); err != nil {
		return nil, -1, err
	}
	fd, err := unix.MemfdCreate("sdpnet", memfdFlags)
	if err != nil {
		return nil, -1, os.NewSyscallError("memfd_create", err)
	}
	var s *segment
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(wholeSegment))); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, sizeSeals|unix.F_SEAL_SEAL)
		err = os.NewSyscallError("seal", err)
	}
	if err == nil {
		s, err = mapSegment(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, -1, err
	}
	return s, fd, nil
}

// checkSegment makes sure that no access to a mapping of the peer's descriptor
// can fault or wait on a file system.
func checkSegment(fd int) error {
	// Only memory files have seals, so nothing below can block.
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&sizeSeals != sizeSeals {
		return fmt.Errorf("the segment is not sealed against resizing: %w", unix.EPROTO)
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil || fs.Type != unix.TMPFS_MAGIC {
		return fmt.Errorf("the segment is not on tmpfs: %w", unix.EPROTO)
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Size != int64(wholeSegment) {
		return fmt.Errorf("the segment has %d bytes, not %d: %w", st.Size, wholeSegment, unix.EPROTO)
	}
	return nil
}

func mapSegment(fd int) (*segment, error) {
	if !admitSegment() {
		return nil, errNearLimit
	}
	b, err := mapUnlocked(fd)
	if err != nil {
		releaseSegment()
		return nil, err
	}
	// The mapping is sparse. Huge pages or a core dump would fill it.
	_ = unix.Madvise(b, unix.MADV_NOHUGEPAGE)
	_ = unix.Madvise(b, unix.MADV_DONTDUMP)
	return (*segment)(unsafe.Pointer(unsafe.SliceData(b))), nil
}

func (s *segment) unmap() {
	_ = unix.MunmapPtr(unsafe.Pointer(s), uintptr(wholeSegment))
	releaseSegment()
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

var pageSize = os.Getpagesize()

// punch gives the whole pages within b back to the kernel. They read as zeros
// afterwards, in both processes.
func punch(b []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) & uintptr(pageSize-1))
	if n := (len(b) - skip) &^ (pageSize - 1); n > 0 {
		_ = unix.Madvise(b[skip:skip+n], unix.MADV_REMOVE) // only memory is at stake
	}
}

// loadWhere loads c.where once.
func (c *cell) loadWhere() (position, length uint32) {
	w := atomic.LoadUint64(&c.where)
	return uint32(w >> 32), uint32(w)
}

func (c *cell) first() *byte { return (*byte)(unsafe.Pointer(c)) }

// sendRing writes one ring to a socket, without entering the scheduler.
func sendRing(fd int) unix.Errno {
	token := byte(tokenRing)
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&token)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return errno
}

// hungUp reports whether either end has shut the socket down. It fails under an
// RLIMIT_NOFILE of 0, for one.
func hungUp(fd int) (bool, error) {
	p := unix.PollFd{Fd: int32(fd), Events: unix.POLLRDHUP}
	var now unix.Timespec
	_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	if errno != 0 {
		return false, errno
	}
	return p.Revents&(unix.POLLRDHUP|unix.POLLHUP) != 0, nil
}
