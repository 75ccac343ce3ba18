package status

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// ConnRecord is a connection's place in the registry. Its owner fills in the
// exported fields before Add.
type ConnRecord struct {
	Source        Source
	Transport     config.Transport // the fast one that it has, or may move to
	Local, Remote fmt.Stringer

	anchored Anchored // Source, unless that is direct
	shard    uint8
	index    int32 // in the shard's conns, under its lock
}

// ListenerRecord is a listener's place in the registry.
type ListenerRecord struct{ Describe func() Listener }

// Connections fill one shard after another, so that a few keep to one that is in the cache.
const perShard = 64

// A shard lists some of the connections. Having many keeps cores from queueing
// for one lock, and a reader from holding one for longer than a short copy.
type shard struct {
	mu     sync.Mutex
	conns  []*ConnRecord
	closed totals // of those that have left conns
}

var registry struct {
	shards [64]shard
	listed atomic.Int64 // connections, listeners and standing orders

	mu        sync.Mutex // guards what follows; the atomics may be read without it
	listeners map[*ListenerRecord]struct{}
	stop      func()      // ends the server, if that runs
	serving   atomic.Bool // stop is set
	settling  atomic.Bool // a timer is about to call settle
}

// Add lists r. It comes before the program has the connection.
func (r *ConnRecord) Add() {
	r.anchored, _ = r.Source.(Anchored)
	r.shard = uint8(registry.listed.Load() / perShard % int64(len(registry.shards)))
	s := &registry.shards[r.shard]
	s.mu.Lock()
	r.index = int32(len(s.conns))
	s.conns = append(s.conns, r)
	s.mu.Unlock()
	registry.listed.Add(1)
	if r.anchored != nil {
		r.applyOrders()
		settleSoon()
	} else if !settled() {
		registry.mu.Lock()
		defer registry.mu.Unlock()
		settle()
	}
}

// Remove takes r off the list, once, and keeps its counters in the totals.
func (r *ConnRecord) Remove() {
	final := r.Source.Traffic()
	final.Counters.MemoryHeld = 0
	s := &registry.shards[r.shard]
	s.mu.Lock()
	last := len(s.conns) - 1
	s.conns[last].index = r.index
	s.conns[r.index], s.conns[last] = s.conns[last], nil
	s.conns = s.conns[:last]
	s.closed.count(r, final)
	s.mu.Unlock()
	registry.listed.Add(-1)
	settleSoon()
}

// Add lists r.
func (r *ListenerRecord) Add() {
	g := &registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.listeners == nil {
		g.listeners = map[*ListenerRecord]struct{}{}
	}
	g.listeners[r] = struct{}{}
	g.listed.Add(1)
	settle()
}

// Remove takes r off the list, if it is on it.
func (r *ListenerRecord) Remove() {
	g := &registry
	g.mu.Lock()
	if _, listed := g.listeners[r]; listed {
		delete(g.listeners, r)
		g.listed.Add(-1)
	}
	g.mu.Unlock()
	settleSoon()
}

// settleAfter is how long the server lags behind the first anchored connection and
// the last of any kind, so that a short one does not pay for a socket. It is well
// within the time that a leak checker allows.
const settleAfter = 50 * time.Millisecond

func settled() bool { return (registry.listed.Load() > 0) == registry.serving.Load() }

// settle has the server run while anything is listed. A synctest bubble may stop
// it, but cannot own its goroutine or a timer. The caller holds registry.mu.
//
// It looks again after each change, because whoever changed the count meanwhile
// may have seen the old state and thought it right.
func settle() {
	for g := &registry; !settled(); g.serving.Store(g.stop != nil) {
		switch {
		case g.stop != nil:
			g.stop()
			g.stop = nil
		case poller.InBubble():
			return
		default:
			g.stop = startServing()
		}
	}
}

func settleSoon() {
	g := &registry
	if g.settling.Load() || settled() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if poller.InBubble() {
		settle()
	} else if !g.settling.Swap(true) {
		time.AfterFunc(settleAfter, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.settling.Store(false)
			settle()
		})
	}
}

func listeners() []*ListenerRecord {
	registry.mu.Lock()
	defer registry.mu.Unlock()
	return slices.Collect(maps.Keys(registry.listeners))
}

// walk calls visit for each open connection, under no lock of the registry. It
// returns the totals of the closed ones.
func walk(visit func(*ConnRecord)) (closed totals) {
	var conns []*ConnRecord
	for i := range registry.shards {
		s := &registry.shards[i]
		s.mu.Lock()
		conns = append(conns[:0], s.conns...)
		closed.add(s.closed)
		s.mu.Unlock()
		for _, r := range conns {
			visit(r)
		}
	}
	return closed
}
