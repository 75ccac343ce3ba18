package bufpool

import (
	"math/bits"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// The sizes of buffers run from MinSize to MaxSize, each four times the last.
const (
	MinSize = 1<<10 + 64
	MaxSize = MinSize << (2 * (classes - 1))
)

const (
	classes     = 4
	blockSize   = MaxSize
	arenaBlocks = 16
)

// class is a size of buffer.
type class uint8

// classFor returns the smallest class that holds size, or else the largest.
func classFor(size int) class {
	c := class(0)
	for c < classes-1 && c.size() < size {
		c++
	}
	return c
}

func (c class) size() int { return MinSize << (2 * c) }

// allFree is the free set of a block that has nothing handed out.
func (c class) allFree() uint64 { return ^uint64(0) >> (64 - blockSize/c.size()) }

// Buffer is registered memory on loan from a Pool.
type Buffer struct {
	block   *block
	index   uint8
	purpose Purpose
}

// Bytes returns the memory, which is nil for the zero Buffer.
func (b Buffer) Bytes() []byte {
	if b.block == nil {
		return nil
	}
	size := b.block.class.size()
	start := int(b.index) * size
	return b.block.mem[start : start+size : start+size]
}

// LKey returns the key for work requests that use the buffer.
func (b Buffer) LKey() verbs.LKey { return b.block.arena.lkey }

// memory is what the pool needs of a physreg.Arena.
type memory interface {
	Bytes() []byte
	LKey() verbs.LKey
	Free()
}

type arena struct {
	memory memory
	lkey   verbs.LKey
	blocks int
	unused []*block
	stale  bool // it was empty at the last sweep, and has been since
}

func newArena(m memory) *arena {
	a := &arena{memory: m, lkey: m.LKey(), blocks: len(m.Bytes()) / blockSize}
	for i := a.blocks - 1; i >= 0; i-- {
		a.unused = append(a.unused, &block{arena: a, mem: m.Bytes()[i*blockSize:][:blockSize]})
	}
	return a
}

func (a *arena) empty() bool { return len(a.unused) == a.blocks }

// block is a run of buffers of one class. The class changes only while none of
// them is handed out.
type block struct {
	arena *arena
	mem   []byte
	class class
	free  uint64 // a bit for each buffer
	place int    // in its shelf, while it is on one
}

// shelf holds the blocks of one class that are partly handed out.
type shelf []*block

func (s *shelf) add(b *block) {
	b.place = len(*s)
	*s = append(*s, b)
}

func (s *shelf) remove(b *block) {
	last := len(*s) - 1
	moved := (*s)[last]
	(*s)[b.place], moved.place = moved, b.place
	(*s)[last] = nil
	*s = (*s)[:last]
}

// take hands out a buffer. The shelf is not empty.
func (s *shelf) take(p Purpose) Buffer {
	b := (*s)[len(*s)-1]
	index := bits.TrailingZeros64(b.free)
	if b.free &^= 1 << index; b.free == 0 {
		s.remove(b)
	}
	return Buffer{block: b, index: uint8(index), purpose: p}
}
