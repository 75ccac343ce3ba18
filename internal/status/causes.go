package status

import (
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/config"
)

// The events in the lives of this process's connections.
var (
	StayedOnTCP, MovedDown Tally
	MovedUp                atomic.Uint64
	Fallbacks              atomic.Uint64 // dials that ended on a kernel socket
)

const (
	// maxCauses bounds a Tally, since a cause may name an address or a user.
	maxCauses   = 64
	otherCauses = "other causes"
)

// A Cause is one reason, or one for shared memory and one for RDMA.
type Cause [2]string

func (c Cause) String() string {
	if c[1] == "" || c[0] == c[1] {
		return c[0]
	}
	return "shm: " + c[0] + "; rdma: " + c[1]
}

// A Tally counts events by cause. Its lock is taken under any other.
type Tally struct {
	mu      sync.Mutex
	entries []tallied // a map would make a new goroutine's stack grow, which costs more than a search
}

type tallied struct {
	cause Cause
	count uint64
}

// Add counts one event.
func (t *Tally) Add(c Cause) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.entries {
		if e := &t.entries[i]; e.cause == c || i == maxCauses {
			e.count++
			return
		}
	}
	if len(t.entries) == maxCauses {
		c = Cause{otherCauses}
	}
	t.entries = append(t.entries, tallied{c, 1})
}

// Counts returns a copy of the counts.
func (t *Tally) Counts() map[string]uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	counts := make(map[string]uint64, len(t.entries))
	for _, e := range t.entries {
		counts[e.cause.String()] += e.count
	}
	return counts
}

// NotePlain counts a connection that is package net's own. Nothing tells us when
// that closes, so it keeps the server running only if the user asks, and then for good.
func NotePlain(c Cause) {
	StayedOnTCP.Add(c)
	stayIfAsked()
}

var stayIfAsked = sync.OnceFunc(func() {
	if config.AlwaysListed() {
		registry.listed.Add(1)
		settleSoon()
	}
})
