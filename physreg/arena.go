package physreg

import (
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

var errAddressSpace = fmt.Errorf("the limit on address space (ulimit -v) leaves no room: %w", syscall.ENOMEM)

// Arena is zeroed memory outside the Go heap, registered for local access only.
type Arena struct {
	mem []byte
	reg registration
}

// NewArena maps and registers size bytes. Past the memlock limit, or near
// the limit on address space, the error wraps ENOMEM.
func (d *Domain) NewArena(size int) (*Arena, error) {
	if !mayMap(size) {
		return nil, errAddressSpace
	}
	mem, err := mapPages(size)
	if err != nil {
		return nil, err
	}
	reg, err := d.register(mem, verbs.LocalWrite)
	if err != nil {
		unmapPages(mem)
		return nil, err
	}
	return &Arena{mem: mem, reg: reg}, nil
}

// Bytes returns the memory, which is valid until Free.
func (a *Arena) Bytes() []byte { return a.mem }

// LKey returns the key that covers all of it.
func (a *Arena) LKey() verbs.LKey { return a.reg.mr.LKey }

// Free gives the memory back. No posted work request may refer to it.
func (a *Arena) Free() {
	// Unmapping is safe even if this fails: the pinned pages then stay the device's.
	_ = a.reg.deregister()
	unmapPages(a.mem)
}
