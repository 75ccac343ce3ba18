package shm

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/physreg"
)

// A seccomp filter may answer memfd_create by killing the process, as systemd's do. No
// call tells what a filter would do. So a process that has one lets a child try first.

var errMemfdKills = &config.Unavailable{
	Cause:  "this process's seccomp filter forbids memfd_create",
	Remedy: "allow it, as in the SystemCallFilter of the service's unit",
	Err:    unix.EPERM,
}

var sandbox struct {
	sync.Mutex
	tried   bool
	verdict error
}

// checkMemfd returns nil if the process will outlive a call of memfd_create.
func checkMemfd() error {
	if mode, err := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0); err != nil || mode == 0 {
		return nil //nolint:nilerr // the kernel has no seccomp
	}
	sandbox.Lock()
	defer sandbox.Unlock()
	if !sandbox.tried {
		lives, err := childOutlivesMemfd()
		if err != nil {
			return fmt.Errorf("trying memfd_create under this process's seccomp filter: %w", err)
		}
		sandbox.tried = true
		if !lives {
			sandbox.verdict = errMemfdKills
		}
	}
	return sandbox.verdict
}

func childOutlivesMemfd() (bool, error) {
	if pinned, _ := physreg.Totals(); pinned > 0 && !forkSparesPinnedPages() {
		return false, unix.EBUSY
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// The child must run none of Go's signal handlers.
	var all, before unix.Sigset_t
	for i := range all.Val {
		all.Val[i]--
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before); err != nil {
		return false, os.NewSyscallError("sigprocmask", err)
	}
	pid, errno := forkAndTry()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) // it has just worked
	if errno != 0 {
		return false, os.NewSyscallError("clone", errno)
	}
	for {
		var end unix.WaitStatus
		if _, err := unix.Wait4(int(pid), &end, unix.WALL, nil); err != unix.EINTR { //nolint:errorlint // a bare errno
			return end.Exited(), os.NewSyscallError("wait4", err)
		}
	}
}

// forkAndTry starts a child that sends no SIGCHLD, leaves no core, and holds no copy of
// our descriptors. Its call names no file, and so makes none.
//
//go:nosplit
//go:norace
func forkAndTry() (pid uintptr, errno syscall.Errno) {
	first, second := uintptr(unix.CLONE_FILES), uintptr(0)
	if runtime.GOARCH == "s390x" {
		first, second = second, first
	}
	pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE, first, second, 0, 0, 0, 0)
	for errno == 0 && pid == 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0, 0, 0, 0, 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_MEMFD_CREATE, 0, memfdFlags, 0, 0, 0, 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
	}
	return pid, errno
}

// forkSparesPinnedPages reports whether the kernel is Linux 5.12 or later. Before that,
// a page that we write after a fork may cease to be the one that an adapter has.
func forkSparesPinnedPages() bool {
	var name unix.Utsname
	var major, minor int
	_ = unix.Uname(&name)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return major > 5 || major == 5 && minor >= 12
}

// mapUnlocked maps a segment with no page in it, even after mlockall, which would fill
// and lock a mapping that starts out accessible.
func mapUnlocked(fd int) ([]byte, error) {
	p, err := unix.MmapPtr(fd, 0, nil, uintptr(wholeSegment), unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	b := unsafe.Slice((*byte)(p), wholeSegment)
	if unix.Madvise(b, unix.MADV_DONTNEED) != nil { // which fails if it is locked
		err = os.NewSyscallError("munlock", unix.Munlock(b))
	}
	if err == nil {
		err = os.NewSyscallError("mprotect", unix.Mprotect(b, unix.PROT_READ|unix.PROT_WRITE))
	}
	if err != nil {
		_ = unix.MunmapPtr(p, uintptr(wholeSegment))
		return nil, err
	}
	return b, nil
}
