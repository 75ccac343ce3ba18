package verbs

import "unsafe"

// Address is where b starts, as a work request wants it. The memory must stay
// there while the device uses it: b must not be on a goroutine's stack.
func Address(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}
