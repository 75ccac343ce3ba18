package cm

import (
	"maps"
	"sync"
	"time"
)

// maxCached is the most entries in one cache.
const maxCached = 4096

// A cache remembers values for a while, and forgets some early if it is full. The zero
// value is ready.
type cache[K comparable, V any] struct {
	mu        sync.Mutex
	entries   map[K]cached[V]
	evictedAt time.Time
}

type cached[V any] struct {
	value V
	until time.Time
}

// get returns the zero value for a key that is not remembered.
func (c *cache[K, V]) get(key K) V {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries[key].at(time.Now())
}

func (e cached[V]) at(now time.Time) (v V) {
	if now.Before(e.until) {
		return e.value
	}
	return v
}

func (c *cache[K, V]) put(key K, value V, life time.Duration) {
	c.update(key, life, func(V) V { return value })
}

// update remembers and returns what change makes of what get would give.
func (c *cache[K, V]) update(key K, life time.Duration, change func(V) V) V {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	value := change(c.entries[key].at(now))
	if len(c.entries) >= maxCached {
		maps.DeleteFunc(c.entries, func(_ K, e cached[V]) bool { return !now.Before(e.until) })
		for old := range c.entries {
			if len(c.entries) <= maxCached*3/4 {
				break
			}
			delete(c.entries, old)
			c.evictedAt = now
		}
	}
	if c.entries == nil {
		c.entries = map[K]cached[V]{}
	}
	c.entries[key] = cached[V]{value, now.Add(life)}
	return value
}

// wholeSince returns when the cache last forgot an entry early.
func (c *cache[K, V]) wholeSince() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.evictedAt
}

func (c *cache[K, V]) forget(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, key)
}

func (c *cache[K, V]) forgetAll(match func(K) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.entries, func(key K, _ cached[V]) bool { return match(key) })
}
