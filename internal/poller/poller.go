package poller

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// linger is how long the poller stays on a source after its last event.
	linger = 60 * time.Microsecond

	// Wake-ups closer together than hotGap suggest that lingering would pay.
	hotGap = 250 * time.Microsecond

	// goschedEvery is how long an idle poller keeps other goroutines waiting.
	goschedEvery = 4 * time.Microsecond
)

// Source is something with a doorbell that can also be polled.
type Source interface {
	// Poll dispatches what is ready, and reports whether there was any.
	Poll() bool
	// Sleep arms the doorbell and looks again. It returns false if work has
	// arrived meanwhile.
	Sleep() bool
}

// Entry is a Source's place in the poller. It never runs two of the source's
// methods at once.
type Entry struct {
	src Source

	mu     sync.Mutex // held around the source's methods
	closed bool
	active atomic.Bool // the poller has it, or is about to; set under mu

	lastHit time.Duration // the poller's own
}

var shared struct {
	mu      sync.Mutex
	joining []*Entry
	joined  atomic.Bool // joining is not empty
	running atomic.Bool // set under mu

	lastWake atomic.Int64 // when a doorbell last woke anyone
	hot      atomic.Bool
	tries    backoff // under mu
}

// NewEntry returns an entry for s, whose doorbell the caller has armed.
func NewEntry(s Source) *Entry {
	netTurn.retain()
	return &Entry{src: s}
}

// Close ends the polling of the source. It must not be called from Poll.
func (e *Entry) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.closed = true
		netTurn.release()
	}
}

// Woken records that a doorbell woke a goroutine.
func Woken() {
	t := int64(now())
	shared.hot.Store(t-shared.lastWake.Swap(t) < int64(hotGap))
}

// Rung serves a ring of the source's doorbell.
func (e *Entry) Rung() {
	Woken()
	for !e.serve() {
		runtime.Gosched()
	}
}

// serve polls once, and reports whether the source will be served again.
func (e *Entry) serve() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return true
	}
	e.src.Poll()
	return e.join() || e.src.Sleep()
}

// Expect says that a goroutine is about to park on the source. It reports
// whether the poller is watching it. The source's Poll may be waiting for a
// lock that the caller holds, so Expect does not wait for Poll.
func (e *Entry) Expect() bool {
	if e.active.Load() {
		return true
	}
	if !shared.hot.Load() && !shared.running.Load() || !e.mu.TryLock() {
		return false
	}
	defer e.mu.Unlock()
	return !e.closed && e.join()
}

// join hands e to the poller, if that is running or worth starting.
func (e *Entry) join() bool {
	if e.active.Load() {
		return true
	}
	if !shared.running.Load() && (!shared.hot.Load() || crowded()) {
		return false
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if !shared.running.Load() {
		if !shared.tries.allow() {
			return false
		}
		shared.running.Store(true)
		go run()
	}
	e.active.Store(true)
	shared.joining = append(shared.joining, e)
	shared.joined.Store(true)
	return true
}

// poll polls e, and lets go of it if it has been quiet for too long.
func (e *Entry) poll(t, patience time.Duration) (hit, keep bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return false, false
	case e.src.Poll():
		e.lastHit = 0 // the clock is read after the woken goroutines have run
		if patience > 0 || !e.src.Sleep() {
			return true, true
		}
	case e.lastHit == 0 && patience > 0:
		e.lastHit = t
		return false, true
	case t-e.lastHit < patience || !e.src.Sleep():
		return false, true
	}
	e.active.Store(false)
	return false, false
}

// run is the poller. It ends when no source is left.
func run() {
	var (
		entries  []*Entry
		hits     int
		core     yielder
		idleFrom = now()
		ceded    = idleFrom
	)
	refreshProcs()
	for {
		if len(entries) == 0 || shared.joined.Load() {
			if entries = admit(entries, hits); len(entries) == 0 {
				return
			}
		}
		t, patience, busy := now(), linger, false
		if crowdedAt(t) {
			patience = 0
		}
		entries = slices.DeleteFunc(entries, func(e *Entry) bool {
			hit, keep := e.poll(t, patience)
			busy = busy || hit
			return !keep
		})
		if busy {
			hits++
			core.hit()
		} else if core.due(t - idleFrom) {
			core.yield(t, t-idleFrom)
		}
		if busy || t-ceded >= goschedEvery {
			if !netTurn.takeIfDue(t, pollerTurn) {
				runtime.Gosched()
			}
			if ceded = now(); busy {
				idleFrom = ceded
			}
		}
	}
}

// admit adds the entries that are joining. If there are none at all, the
// poller has stopped.
func admit(entries []*Entry, hits int) []*Entry {
	shared.mu.Lock()
	defer shared.mu.Unlock()
	for _, e := range shared.joining {
		e.lastHit = 0
	}
	entries = append(entries, shared.joining...)
	clear(shared.joining)
	shared.joining = shared.joining[:0]
	shared.joined.Store(false)
	if len(entries) == 0 {
		shared.running.Store(false)
		shared.hot.Store(false)
		shared.tries.record(hits > 1)
	}
	return entries
}
