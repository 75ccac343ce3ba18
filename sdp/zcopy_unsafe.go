package sdp

import "unsafe"

// misalignment is how far b starts after a multiple of alignment.
func misalignment(b []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(b))) % alignment)
}
