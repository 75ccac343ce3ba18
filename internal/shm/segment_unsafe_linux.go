package shm

import (
	"fmt"
	"math/bits"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	segmentSize = int(unsafe.Sizeof(segment{}))
	sizeSeals   = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
)

// newSegment makes and maps a segment. The caller closes the descriptor.
func newSegment() (*segment, int, error) {
	fd, err := unix.MemfdCreate("sdpnet", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, -1, os.NewSyscallError("memfd_create", err)
	}
	var s *segment
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(segmentSize))); err == nil {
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
	if err := unix.Fstat(fd, &st); err != nil || st.Size != int64(segmentSize) {
		return fmt.Errorf("the segment has %d bytes, not %d: %w", st.Size, segmentSize, unix.EPROTO)
	}
	return nil
}

// maxMapped keeps segments from using up a 32-bit address space, where the next
// growth of the heap would end the program. There it is about 1 GiB.
const maxMapped = 32 << (bits.UintSize / 64 * 20)

var mapped atomic.Int32

func mapSegment(fd int) (*segment, error) {
	if mapped.Add(1) > maxMapped {
		mapped.Add(-1)
		return nil, os.NewSyscallError("mmap", unix.ENOMEM)
	}
	p, err := unix.MmapPtr(fd, 0, nil, uintptr(segmentSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		mapped.Add(-1)
		return nil, os.NewSyscallError("mmap", err)
	}
	// The mapping is sparse. Huge pages or a core dump would fill it.
	s := (*segment)(p)
	_ = unix.Madvise(bytesOf(s), unix.MADV_NOHUGEPAGE)
	_ = unix.Madvise(bytesOf(s), unix.MADV_DONTDUMP)
	return s, nil
}

func (s *segment) unmap() {
	_ = unix.MunmapPtr(unsafe.Pointer(s), uintptr(segmentSize))
	mapped.Add(-1)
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

// ring writes one byte to a bell. If the socket is full, a ring is waiting
// already, and if it is broken, its reader will find out.
func ring(fd int) {
	token := byte(tokenRing)
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&token)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

// hungUp reports whether either end has shut the socket down.
func hungUp(fd int) bool {
	p := unix.PollFd{Fd: int32(fd), Events: unix.POLLRDHUP}
	var now unix.Timespec
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
		if errno != unix.EINTR {
			return errno != 0 || n > 0
		}
	}
}
