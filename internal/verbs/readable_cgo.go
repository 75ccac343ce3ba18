//go:build linux && cgo

package verbs

/*
#include "shim.h"
*/
import "C"

import "runtime/cgo"

// OnReadable calls f once, when fd has something to read. A thread of C's waits
// for that, so until then the process has no goroutine for it.
func OnReadable(fd int, f func()) error {
	callback := cgo.NewHandle(f)
	err := errno(C.sdpnet_on_readable(C.int(fd), C.uintptr_t(callback)))
	if err != nil {
		callback.Delete()
	}
	return err
}

//export sdpnetReadable
func sdpnetReadable(callback C.uintptr_t) {
	h := cgo.Handle(callback)
	defer h.Delete()
	h.Value().(func())()
}
