package poller

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Source is something with a doorbell that can also be polled.
type Source interface {
	// Poll dispatches what is ready, and reports whether there was any.
	Poll() bool
	// Sleep arms the doorbell and looks again. It returns false if work has
	// arrived meanwhile.
	Sleep() bool
}

// Entry is a Source's place with a poller. It never runs two of the source's
// methods at once.
type Entry struct {
	src    Source
	poller *poller     // nil if the source was made in a synctest bubble
	active atomic.Bool // the poller has it, or is about to; set under mu

	// Every writer reads the fields above, and every poll writes those below.
	_ [64]byte

	mu     sync.Mutex // held around the source's methods
	closed bool

	// What the current Poll has told Caught.
	messages int
	answer   bool

	idleSince time.Duration // the poller's own; zero just after a hit
}

var entries atomic.Uint32

// NewEntry returns an entry for s, whose doorbell the caller has armed. Entries
// that are made one after the other go to different pollers, if there are several.
func NewEntry(s Source) *Entry {
	netTurn.retain()
	e := &Entry{src: s}
	if n := Count(); !InBubble() {
		e.poller = &pollers[entries.Add(1)%uint32(n)]
	}
	return e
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

// Caught lets Poll say what it found: how many connections it woke, and whether
// that was the answer to the last thing sent, on the connection that it has woken
// the last few times too. A Poll that reports work without calling Caught has found one answer.
func (e *Entry) Caught(messages int, answer bool) { e.messages, e.answer = messages, answer }

// Warm reports whether the source's poller is running, or would start if expected.
func (e *Entry) Warm() bool { return e.poller != nil && e.poller.warm.Load() }

// Woken records that a doorbell of the source woke a goroutine.
func (e *Entry) Woken() {
	if e.poller != nil {
		e.poller.woken()
	}
}

// Rung serves a ring of the source's doorbell, for as long as that takes.
func (e *Entry) Rung() {
	e.Woken()
	for !e.Serve() {
		runtime.Gosched()
	}
}

// Serve polls once. It reports whether the poller or the doorbell will bring the
// next event. If not, the caller must call it again.
func (e *Entry) Serve() bool {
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

// Expect says that something is due from the source. It reports whether a
// poller is watching it. The source's Poll may be waiting for a lock that the
// caller holds, so Expect does not wait for Poll.
func (e *Entry) Expect() bool {
	if e.active.Load() {
		return true
	}
	if !e.Warm() || !e.mu.TryLock() {
		return false
	}
	defer e.mu.Unlock()
	return !e.closed && e.join()
}

// join hands e to its poller, if that is worth while.
func (e *Entry) join() bool {
	if !e.active.Load() && e.Warm() && e.poller.add(e) {
		e.active.Store(true)
	}
	return e.active.Load()
}

// poll polls e, and lets go of it once it has been idle for patience. It returns
// what catching its events has saved.
func (e *Entry) poll(t, patience time.Duration) (saved time.Duration, keep bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return 0, false
	}
	e.Caught(1, true)
	if e.src.Poll() {
		e.idleSince = 0 // the clock is read after the woken goroutines have run
		saved = time.Duration(e.messages) * messageWorth
		if p := e.poller; p.lastHit != e {
			p.lastHit = e
		} else if e.answer {
			saved = answerWorth
		}
	} else if e.idleSince == 0 {
		e.idleSince = t
	}
	if patience > 0 && (e.idleSince == 0 || t-e.idleSince < patience) || !e.src.Sleep() {
		return saved, true
	}
	e.active.Store(false)
	return saved, false
}
