package sdpnet

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/physreg"
)

// A Buffer is memory that suits large Reads and Writes over RDMA. Any memory can
// go uncopied, but must be registered with the adapter for each call. A Buffer
// is registered at its first such use, and stays so while the cache has room.
// On other transports, and with no adapter, it is plain memory.
//
// It lies outside the Go heap, so the garbage collector never frees it.
type Buffer struct {
	mem atomic.Pointer[physreg.Buffer]
}

// NewBuffer returns a buffer of n zero bytes. The caller must Free it.
func NewBuffer(n int) (*Buffer, error) {
	if n < 0 {
		return nil, errors.New("sdpnet: buffer of negative size")
	}
	mem, err := physreg.NewBuffer(n)
	if err != nil {
		return nil, fmt.Errorf("sdpnet: buffer of %d bytes: %w", n, err)
	}
	b := new(Buffer)
	b.mem.Store(mem)
	return b, nil
}

// Bytes returns the memory, or nil after Free. Any part of it may be passed to
// Read or Write, on any connection. It must not be remapped, nor discarded with
// madvise.
func (b *Buffer) Bytes() []byte {
	if mem := b.mem.Load(); mem != nil {
		return mem.Bytes()
	}
	return nil
}

// Free gives the memory back. No call may be using it, and to touch it
// afterwards may crash the program. A second Free does nothing.
func (b *Buffer) Free() {
	if mem := b.mem.Swap(nil); mem != nil {
		mem.Free()
	}
}
