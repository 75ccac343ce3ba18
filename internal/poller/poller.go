package poller

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// linger is how long the poller stays on a source after its last event. It
	// outlasts a wake-up, or two sleeping ends would never catch each other awake,
	// and a gRPC call's way through both programs.
	linger = 200 * time.Microsecond

	// pollerYield is how long an idle poller waits before it tries a yield.
	pollerYield = 30 * time.Microsecond

	// goschedEvery is how long an idle poller keeps other goroutines waiting.
	goschedEvery = 10 * time.Microsecond

	// Wake-ups closer together than hotGap suggest that lingering would pay.
	hotGap = 400 * time.Microsecond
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
	lastWake atomic.Int64 // when a doorbell last woke anyone
	warm     atomic.Bool  // lingering is thought to pay

	mu      sync.Mutex
	joining []*Entry
	joined  atomic.Bool // joining is not empty
	running atomic.Bool // set under mu
	tries   backoff     // of becoming warm

	// The poller's own, kept from one run to the next.
	entries []*Entry
	core    yielder
}

// NewEntry returns an entry for s, whose doorbell the caller has armed.
func NewEntry(s Source) *Entry {
	netTurn.retain()
	refreshProcs()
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

// Warm reports whether the poller is running, or would start if expected.
func Warm() bool { return shared.warm.Load() }

// Woken records that a doorbell woke a goroutine.
func Woken() {
	t := now()
	watchedAt.Store(0)
	if t-time.Duration(shared.lastWake.Swap(int64(t))) >= hotGap || Warm() || crowd.at(t) {
		return
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if shared.tries.allow() {
		shared.warm.Store(true)
	}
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
	// Of the goroutines woken here, the last runs first. That must not be the poller.
	joined := e.join()
	e.src.Poll()
	return joined || e.src.Sleep()
}

// Expect says that something is due from the source. It reports whether the
// poller is watching it. The source's Poll may be waiting for a lock that the
// caller holds, so Expect does not wait for Poll.
func (e *Entry) Expect() bool {
	if e.active.Load() {
		return true
	}
	if !Warm() || !e.mu.TryLock() {
		return false
	}
	defer e.mu.Unlock()
	return !e.closed && e.join()
}

// join hands e to the poller, if that is worth while.
func (e *Entry) join() bool {
	if e.active.Load() {
		return true
	}
	if !Warm() {
		return false
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if !shared.running.Swap(true) {
		go run()
	}
	e.active.Store(true)
	shared.joining = append(shared.joining, e)
	shared.joined.Store(true)
	return true
}

// poll polls e, and lets go of it once it has been quiet for patience.
func (e *Entry) poll(t, patience time.Duration) (hit, keep bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return false, false
	}
	if hit = e.src.Poll(); hit {
		e.lastHit = 0 // the clock is read after the woken goroutines have run
	} else if e.lastHit == 0 {
		e.lastHit = t
	}
	if patience > 0 && (hit || t-e.lastHit < patience) || !e.src.Sleep() {
		return hit, true
	}
	e.active.Store(false)
	return hit, false
}

// run is the poller. It ends when no source is left.
func run() {
	s := &shared
	t := now()
	idleFrom, ceded := t, t
	for hits := 0; ; t = now() {
		if (len(s.entries) == 0 || s.joined.Load()) && !admit(hits) {
			return
		}
		patience, busy := linger, false
		if crowd.at(t) {
			patience = 0
		}
		s.entries = slices.DeleteFunc(s.entries, func(e *Entry) bool {
			hit, keep := e.poll(t, patience)
			busy = busy || hit
			return !keep
		})
		if s.core.looked(busy); busy {
			hits++
		} else if len(s.entries) > 0 {
			s.core.offer(t, t-idleFrom >= pollerYield)
		}
		if len(s.entries) > 0 && (busy || t-ceded >= goschedEvery) {
			s.core.breathe(t)
			if !netTurn.takeIfDue(t, pollerTurn) {
				runtime.Gosched()
			}
			if ceded = now(); busy {
				idleFrom = ceded
			}
		}
	}
}

// admit adds the entries that are joining. If there are none at all, it reports
// that the poller has ended, after that many hits.
func admit(hits int) bool {
	s := &shared
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.joining {
		e.lastHit = 0
	}
	s.entries = append(s.entries, s.joining...)
	clear(s.joining)
	s.joining = s.joining[:0]
	s.joined.Store(false)
	if len(s.entries) > 0 {
		return true
	}
	s.core.spent = false
	s.tries.record(hits > 1)
	s.warm.Store(false)
	s.running.Store(false)
	return false
}
