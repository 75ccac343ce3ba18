// This file joins package runtime.

package runtime

import (
	"internal/runtime/syscall/linux"
	"unsafe"
)

var engineThreadName = [16]byte{'s', 'd', 'p', 'n', 'e', 't'}

func nameEngineThread() {
	const setName = 15
	linux.Syscall6(linux.SYS_PRCTL, setName, uintptr(unsafe.Pointer(&engineThreadName)), 0, 0, 0, 0)
}

// slackenSysmon makes each of its naps 5 ms longer. A call from C wakes it, and it would
// otherwise cost more than the call.
func slackenSysmon() {
	const setTimerSlack = 29
	linux.Syscall6(linux.SYS_PRCTL, setTimerSlack, 5e6, 0, 0, 0, 0)
}
