package physreg

import (
	"cmp"
	"slices"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Buffer is memory whose pages stay the same until Free, so that its
// registrations can be cached. It belongs to no device.
type Buffer struct {
	mem    []byte
	mapped bool
}

// NewBuffer returns size bytes of zeros, aligned to a page where RDMA is possible.
func NewBuffer(size int) (*Buffer, error) {
	if !verbs.Built || size == 0 {
		return &Buffer{mem: make([]byte, size)}, nil
	}
	mem, err := mapPages(size)
	if err != nil {
		return nil, err
	}
	b := &Buffer{mem: mem, mapped: true}
	cache.mu.Lock()
	defer cache.mu.Unlock()
	at, _ := cache.search(mem)
	cache.buffers = slices.Insert(cache.buffers, at, b)
	return b, nil
}

// Bytes returns the memory, which is valid until Free.
func (b *Buffer) Bytes() []byte { return b.mem }

// Free drops the buffer's registrations and then its memory. It is called once.
func (b *Buffer) Free() {
	if !b.mapped {
		return
	}
	cache.mu.Lock()
	at, _ := cache.search(b.mem)
	cache.buffers = slices.Delete(cache.buffers, at, at+1)
	cache.mu.Unlock()
	cache.dropAll(func(e *entry) bool { return e.buffer == b })
	unmapPages(b.mem)
}

// Owned reports whether all of b lies in one Buffer.
func Owned(b []byte) bool {
	cache.mu.Lock()
	defer cache.mu.Unlock()
	return cache.owner(b) != nil
}

// search finds the place of b's start among the buffers.
func (c *registrationCache) search(b []byte) (int, bool) {
	return slices.BinarySearchFunc(c.buffers, verbs.Address(b), func(buf *Buffer, addr uint64) int {
		return cmp.Compare(verbs.Address(buf.mem), addr)
	})
}

func (c *registrationCache) owner(b []byte) *Buffer {
	at, exact := c.search(b)
	if !exact {
		at--
	}
	if at < 0 {
		return nil
	}
	buf := c.buffers[at]
	if verbs.Address(b)+uint64(len(b)) > verbs.Address(buf.mem)+uint64(len(buf.mem)) {
		return nil
	}
	return buf
}
