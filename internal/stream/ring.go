package stream

import "slices"

// ring is a queue of bytes that copies each of them only once, unless it has to grow.
type ring struct {
	buf        []byte
	head, size int
}

// parts returns the bytes in order, in the ring's own memory.
func (r *ring) parts() (first, second []byte) {
	end := r.head + r.size
	return r.buf[r.head:min(end, len(r.buf))], r.buf[:max(end-len(r.buf), 0)]
}

func (r *ring) push(p []byte) {
	if need := r.size + len(p); need > len(r.buf) {
		r.resize(max(need, 2*len(r.buf)))
	}
	tail := r.head + r.size
	if tail >= len(r.buf) {
		tail -= len(r.buf)
	}
	copy(r.buf, p[copy(r.buf[tail:], p):])
	r.size += len(p)
}

// drop forgets the oldest n bytes.
func (r *ring) drop(n int) {
	if r.size -= n; r.size == 0 {
		r.head = 0
	} else if r.head += n; r.head >= len(r.buf) {
		r.head -= len(r.buf)
	}
}

// resize gives the ring room for exactly n bytes.
func (r *ring) resize(n int) {
	first, second := r.parts()
	buf := make([]byte, n)
	copy(buf[copy(buf, first):], second)
	r.buf, r.head = buf, 0
}

// after returns a copy of the bytes behind a copy of prefix.
func (r *ring) after(prefix []byte) []byte {
	first, second := r.parts()
	return slices.Concat(prefix, first, second)
}
