package physreg

import (
	"container/list"
	"sync"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// cache is the process's registration cache.
var cache = registrationCache{entries: map[entryKey]*entry{}, maxEntries: 4096, maxBytes: 4 << 30}

// registrationCache keeps Buffers registered, and drops the least recently
// used. An entry is found through its Buffer and not through an address, so a
// new mapping at an old address cannot meet an old registration.
type registrationCache struct {
	mu      sync.Mutex
	buffers []*Buffer // by address
	entries map[entryKey]*entry
	order   list.List // of *entry, the last used first
	bytes   int64

	maxEntries int
	maxBytes   int64 // and at most a quarter of Limit
}

type entryKey struct {
	buffer       *Buffer
	offset, size int // the part that is registered
	domain       *Domain
	access       verbs.Access
}

type entry struct {
	entryKey
	place *list.Element // nil once dropped
	users int           // regions, and the goroutine that registers

	ready chan struct{} // closed once the next two are set
	reg   registration
	err   error
}

// acquire returns the entry that covers b, which may not be ready yet, or nil if
// b is in no Buffer or there is no room. The entry is for the whole Buffer, unless
// exact is set or the cache could never hold that.
func (c *registrationCache) acquire(d *Domain, b []byte, access verbs.Access, exact bool) *entry {
	c.mu.Lock()
	buffer := c.owner(b)
	if buffer == nil {
		c.mu.Unlock()
		return nil
	}
	key := entryKey{buffer: buffer, size: len(buffer.mem), domain: d, access: access}
	if exact || c.entries[key] == nil && int64(key.size) > c.capacity() {
		key.offset, key.size = int(verbs.Address(b)-verbs.Address(buffer.mem)), len(b)
	}
	if e := c.entries[key]; e != nil {
		e.users++
		c.order.MoveToFront(e.place)
		c.mu.Unlock()
		return e
	}
	size := int64(key.size)
	victims, fits := c.makeRoom(size)
	if !fits {
		c.mu.Unlock()
		return nil
	}
	e := &entry{entryKey: key, users: 2, ready: make(chan struct{})}
	e.place, c.entries[key] = c.order.PushFront(e), e
	c.bytes += size
	d.live.Add(1)
	c.mu.Unlock()

	if size < backgroundSize && len(victims) == 0 {
		c.load(e, nil)
	} else {
		go c.load(e, victims)
	}
	return e
}

func (c *registrationCache) capacity() int64 { return min(c.maxBytes, Limit()/4) }

// makeRoom drops the oldest idle entries, if that makes room for size bytes.
func (c *registrationCache) makeRoom(size int64) (victims []*entry, fits bool) {
	excess := c.bytes + size - c.capacity()
	enough := func() bool { return excess <= 0 && len(c.entries)-len(victims) < c.maxEntries }
	for at := c.order.Back(); at != nil && !enough(); at = at.Prev() {
		if e := at.Value.(*entry); e.users == 0 {
			victims = append(victims, e)
			excess -= int64(e.size)
		}
	}
	if !enough() {
		return nil, false
	}
	for _, e := range victims {
		c.drop(e)
	}
	return victims, true
}

func (c *registrationCache) load(e *entry, victims []*entry) {
	for _, v := range victims {
		v.destroy()
	}
	if e.reg, e.err = e.domain.register(e.buffer.mem[e.offset:][:e.size], e.access); e.err != nil {
		c.mu.Lock()
		c.drop(e)
		c.mu.Unlock()
	}
	close(e.ready)
	c.release(e)
}

// drop takes e out of the cache. Its last user destroys it, or with none the caller.
func (c *registrationCache) drop(e *entry) {
	if e.place != nil {
		c.order.Remove(e.place)
		delete(c.entries, e.entryKey)
		c.bytes -= int64(e.size)
		e.place = nil
	}
}

func (c *registrationCache) release(e *entry) {
	c.mu.Lock()
	e.users--
	last := e.users == 0 && e.place == nil
	c.mu.Unlock()
	if last {
		e.destroy()
	}
}

func (c *registrationCache) dropAll(match func(*entry) bool) {
	var idle []*entry
	c.mu.Lock()
	for _, e := range c.entries {
		if match(e) {
			if c.drop(e); e.users == 0 {
				idle = append(idle, e)
			}
		}
	}
	c.mu.Unlock()
	for _, e := range idle {
		e.destroy()
	}
}

func (e *entry) destroy() {
	if e.err == nil {
		_ = e.reg.deregister() // fails only if a window is still bound
	}
	e.domain.live.Done()
}
