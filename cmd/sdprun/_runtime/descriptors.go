// This file joins package internal/runtime/syscall/linux, through which the engine makes
// every system call that gives or closes a descriptor. It keeps the engine's descriptors
// apart from the program's.

package linux

import "unsafe"

// Descriptors has the layout of struct sdprun_descriptors, in the shim's engine.h.
var Descriptors struct {
	netpoll uint32
	owned   [1 << 16]bool
}

// floor leaves the low numbers to the program, which may have plans for them.
const floor = 64

const (
	fDupFDCloexec = 1030
	scmRights     = 1
)

//go:nosplit
func Syscall6(num, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2, errno uintptr) {
	if num == SYS_CLOSE {
		own(a1, false)
	}
	r1, r2, errno = bareSyscall6(num, a1, a2, a3, a4, a5, a6)
	if errno != 0 {
		return r1, r2, errno
	}
	switch num {
	case SYS_EPOLL_CREATE1:
		r1 = lift(r1)
		if Descriptors.netpoll == 0 {
			Descriptors.netpoll = uint32(r1)
		}
	case SYS_EVENTFD2, SYS_OPENAT, sysSocket, sysAccept4, sysMemfdCreate, sysSignalfd4:
		r1 = lift(r1)
	case sysSocketpair:
		pair := (*[2]int32)(unsafe.Pointer(a4))
		pair[0] = int32(lift(uintptr(pair[0])))
		pair[1] = int32(lift(uintptr(pair[1])))
	case SYS_FCNTL:
		if a2 == fDupFDCloexec {
			own(r1, true)
		}
	case sysRecvmsg:
		ownReceived((*msghdr)(unsafe.Pointer(a2)))
	}
	return r1, r2, 0
}

//go:nosplit
func own(fd uintptr, owned bool) {
	if fd < uintptr(len(Descriptors.owned)) {
		Descriptors.owned[fd] = owned
	}
}

//go:nosplit
func lift(fd uintptr) uintptr {
	if fd < floor {
		if high, _, errno := bareSyscall6(SYS_FCNTL, fd, fDupFDCloexec, floor, 0, 0, 0); errno == 0 {
			bareSyscall6(SYS_CLOSE, fd, 0, 0, 0, 0, 0)
			fd = high
		}
	}
	own(fd, true)
	return fd
}

type msghdr struct {
	_       [4]uintptr
	control *struct {
		length      uintptr
		level, kind int32
		fd          uint32
	}
	controlLen uintptr
}

// ownReceived leaves the number as it is, since closing a stranger's descriptor can block.
// The engine keeps only the first of a message.
//
//go:nosplit
func ownReceived(m *msghdr) {
	if m.controlLen >= 20 && m.control.length >= 20 && m.control.kind == scmRights {
		own(uintptr(m.control.fd), true)
	}
}
