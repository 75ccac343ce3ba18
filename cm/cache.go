package cm

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// maxCached is the most entries in one cache.
const maxCached = 4096

// A cache remembers values for a while, and forgets the oldest early if it is full. The zero
// value is ready.
type cache[K comparable, V any] struct {
	mu         sync.Mutex
	entries    map[K]cached[V]
	forgotUpTo time.Time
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
		byEnd := func(a, b cached[V]) int { return a.until.Compare(b.until) }
		last := slices.SortedFunc(maps.Values(c.entries), byEnd)[maxCached/4].until
		maps.DeleteFunc(c.entries, func(_ K, e cached[V]) bool { return !e.until.After(last) })
		c.forgotUpTo = last.Add(-life)
	}
	if c.entries == nil {
		c.entries = map[K]cached[V]{}
	}
	c.entries[key] = cached[V]{value, now.Add(life)}
	return value
}

// wholeSince returns the time after which no entry has been forgotten early, if all have one life.
func (c *cache[K, V]) wholeSince() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.forgotUpTo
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
