//go:build linux

package fault

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

// exhaust takes all but spare of this process's descriptors.
func (p *peer) exhaust(spare int) error {
	// The runtime's poller needs descriptors of its own first.
	if r, w, err := os.Pipe(); err == nil {
		r.Close()
		w.Close()
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}); err != nil {
		return err
	}
	for {
		fd, err := unix.Dup(0)
		if errors.Is(err, unix.EMFILE) {
			break
		}
		if err != nil {
			return err
		}
		p.hoard = append(p.hoard, fd)
	}
	for _, fd := range p.hoard[:spare] {
		unix.Close(fd)
	}
	p.hoard = p.hoard[spare:]
	return nil
}

// limitFileSize sets the limit that a memfd is under too.
func limitFileSize(bytes uint64) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil {
		return err
	}
	limit.Cur = min(bytes, limit.Max)
	return unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)
}

// limit sets one of this process's limits. Those on memory count from what it
// has already.
func limit(what string, n uint64) error {
	rule := map[string]struct {
		resource int
		used     string
	}{
		"address-space": {unix.RLIMIT_AS, "VmSize"},
		"data":          {unix.RLIMIT_DATA, "VmData"},
		"descriptors":   {unix.RLIMIT_NOFILE, ""},
		"locked-memory": {unix.RLIMIT_MEMLOCK, ""},
	}[what]
	if rule.used != "" {
		status, err := os.ReadFile("/proc/self/status")
		if err != nil {
			return err
		}
		n += uint64(statusField(status, rule.used)) << 10
	}
	return syscall.Setrlimit(rule.resource, &syscall.Rlimit{Cur: n, Max: n})
}

// relieve undoes exhaust and limitFileSize.
func (p *peer) relieve() error {
	for _, fd := range p.hoard {
		unix.Close(fd)
	}
	p.hoard = nil
	return limitFileSize(unix.RLIM_INFINITY)
}

// deny makes a system call fail with EPERM in this process, as a sandbox would.
func deny(what string) error { return filter(what, unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM)) }

// filter has the kernel answer a system call with that action.
func filter(what string, action uint32) error {
	const anyArgument = -1
	rule := map[string]struct {
		call     uint32
		argument int32
	}{
		"memfd":   {unix.SYS_MEMFD_CREATE, anyArgument},
		"ptrace":  {unix.SYS_PTRACE, anyArgument},
		"netlink": {unix.SYS_SOCKET, unix.AF_NETLINK},
		"unix":    {unix.SYS_SOCKET, unix.AF_UNIX},
	}[what]
	// The offsets are those of struct seccomp_data.
	firstArgument := uint32(16)
	if cpu.IsBigEndian {
		firstArgument += 4
	}
	const load, equal, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	filter := []unix.SockFilter{
		{Code: load, K: 0},
		{Code: equal, K: rule.call, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: equal, K: uint32(rule.argument), Jf: 1},
		{Code: verdict, K: action},
		{Code: verdict, K: unix.SECCOMP_RET_ALLOW},
	}
	if rule.argument == anyArgument {
		filter[3].Jf = 0
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}

// isolate makes a new, empty file system this process's root, with no /proc,
// /sys, /tmp or /dev/shm. A volume, if given, appears as /volume. The process
// must have its own mount namespace.
func isolate(root string, volume []string) error {
	if err := unix.Mount("none", root, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, source := range volume {
		target := filepath.Join(root, "volume")
		if err := errors.Join(os.Mkdir(target, 0o755), unix.Mount(source, target, "", unix.MS_BIND, "")); err != nil {
			return err
		}
	}
	return errors.Join(unix.Chroot(root), unix.Chdir("/"))
}
