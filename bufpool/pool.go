package bufpool

import (
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/physreg"
)

const (
	// sweepEvery is half of the longest that an empty arena is kept.
	sweepEvery = 500 * time.Millisecond

	// retryAfter spaces out the background registrations after one has failed.
	retryAfter = time.Second
)

var errBudget = fmt.Errorf("the budget for RDMA buffers is used up: %w", syscall.ENOMEM)

// Pool lends the buffers of one domain. It is safe for concurrent use.
type Pool struct {
	allocate func(size int) (memory, error)

	// resizing is held while arenas are registered or freed, which is slow. It
	// comes before mu.
	resizing sync.Mutex

	mu       sync.Mutex
	arenas   []*arena // oldest first, and used in that order, so that the newest drain
	shelves  [classes]shelf
	budget   budget
	sweeper  *time.Timer // set while a sweep is due
	adding   bool        // a goroutine is adding an arena for TryGet
	failedAt time.Time   // when that last failed
	closed   bool
}

// New returns an empty pool whose arenas will belong to d.
func New(d *physreg.Domain) *Pool {
	return &Pool{
		allocate: func(size int) (memory, error) { return d.NewArena(size) },
		budget:   newBudget(physreg.Limit()),
	}
}

// Get returns n buffers of at least min(size, MaxSize) bytes, or none. It
// registers an arena if it must. For want of memory, the error wraps ENOMEM.
func (p *Pool) Get(purpose Purpose, size, n int) ([]Buffer, error) {
	c := classFor(size)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.budget.take(purpose, c, n) {
		return nil, errBudget
	}
	buffers := make([]Buffer, 0, n)
	for len(buffers) < n {
		if p.stock(c) {
			buffers = append(buffers, p.shelves[c].take(purpose))
			continue
		}
		p.mu.Unlock()
		err := p.addArena()
		p.mu.Lock()
		if err != nil {
			p.budget.give(purpose, c, n-len(buffers))
			for _, b := range buffers {
				p.shelve(b)
			}
			return nil, err
		}
	}
	return buffers, nil
}

// TryGet is Get for the data path. It returns one buffer if one is at hand, and
// leaves any registering to the background.
func (p *Pool) TryGet(purpose Purpose, size int) (Buffer, bool) {
	c := classFor(size)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.budget.take(purpose, c, 1) {
		return Buffer{}, false
	}
	if p.stock(c) {
		return p.shelves[c].take(purpose), true
	}
	p.budget.give(purpose, c, 1)
	if !p.adding && time.Since(p.failedAt) > retryAfter {
		p.adding = true
		go p.addInBackground()
	}
	return Buffer{}, false
}

// Put wipes b and takes it back. No posted work request may refer to it.
func (p *Pool) Put(b Buffer) {
	clear(b.Bytes())
	p.mu.Lock()
	p.shelve(b)
	p.mu.Unlock()
}

// Close frees every arena. No buffer may be used afterwards.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	if p.sweeper != nil {
		p.sweeper.Stop()
	}
	p.mu.Unlock()
	p.sweep()
}

// stock reports whether shelf c has a buffer, after giving it a block if needed.
func (p *Pool) stock(c class) bool {
	if len(p.shelves[c]) > 0 {
		return true
	}
	a := p.roomyArena()
	if a == nil {
		return false
	}
	b := a.unused[len(a.unused)-1]
	a.unused, a.stale = a.unused[:len(a.unused)-1], false
	b.class, b.free = c, c.allFree()
	p.shelves[c].add(b)
	return true
}

func (p *Pool) roomyArena() *arena {
	for _, a := range p.arenas {
		if len(a.unused) > 0 {
			return a
		}
	}
	return nil
}

func (p *Pool) shelve(buf Buffer) {
	b := buf.block
	if b.free&(1<<buf.index) != 0 {
		panic("bufpool: buffer returned twice")
	}
	p.budget.give(buf.purpose, b.class, 1)
	if b.free == 0 {
		p.shelves[b.class].add(b)
	}
	if b.free |= 1 << buf.index; b.free == b.class.allFree() {
		p.shelves[b.class].remove(b)
		if b.arena.unused = append(b.arena.unused, b); b.arena.empty() {
			p.sweepSoon()
		}
	}
}

// addArena makes sure that some arena has an unused block. Near the memlock
// limit it settles for a smaller one.
func (p *Pool) addArena() (err error) {
	p.resizing.Lock()
	defer p.resizing.Unlock()
	p.mu.Lock()
	roomy, full := p.roomyArena() != nil, p.closed || (len(p.arenas)+1)*arenaBlocks*blockSize > poolLimit
	p.mu.Unlock()
	if roomy {
		return nil
	}
	if full {
		return errBudget
	}
	for blocks := arenaBlocks; blocks > 0; blocks /= 4 {
		var m memory
		if m, err = p.allocate(blocks * blockSize); err == nil {
			p.mu.Lock()
			p.arenas = append(p.arenas, newArena(m))
			p.sweepSoon()
			p.mu.Unlock()
			break
		}
	}
	return err
}

func (p *Pool) addInBackground() {
	err := p.addArena()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.adding = false
	if err != nil {
		p.failedAt = time.Now()
	}
}

func (p *Pool) sweepSoon() {
	if p.sweeper == nil && !p.closed {
		p.sweeper = time.AfterFunc(sweepEvery, p.sweep)
	}
}

// sweep frees the arenas that have stayed empty since the last sweep.
func (p *Pool) sweep() {
	p.resizing.Lock()
	defer p.resizing.Unlock()
	var doomed []*arena
	p.mu.Lock()
	p.sweeper = nil
	p.arenas = slices.DeleteFunc(p.arenas, func(a *arena) bool {
		if a.stale || p.closed {
			doomed = append(doomed, a)
			return true
		}
		if a.stale = a.empty(); a.stale {
			p.sweepSoon()
		}
		return false
	})
	p.mu.Unlock()
	for _, a := range doomed {
		a.memory.Free()
	}
}
