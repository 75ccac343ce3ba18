package memlink

import (
	"bytes"
	"io"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// end is one end of a Pair.
type end struct {
	pair   *Pair
	peer   *end
	inside atomic.Bool // a method that needs the engine's lock is running

	handler   link.Handler
	armed     link.Want
	spinning  bool
	spinFor   link.Want
	sleepFor  link.Want
	alarm     chan struct{} // of the Sleep that is prepared
	keepAlive time.Duration

	// Sending.
	reserved []byte
	held     []func() // committed with more set
	wire     []func()
	pumping  bool
	ringUsed int
	refused  bool // Reserve has returned nil, and nothing has changed since

	sealed, reached link.Ticket
	losesAcks       bool

	// Receiving.
	ring    []int // the sizes of the buffers that are not lent, oldest first
	usable  int   // how many of those the peer can reach
	size    int   // of the buffers that are posted from now on
	arrived []message
	lent    []message
	nudged  bool

	regions [2]*region           // of the sending and the receiving direction
	keys    map[link.Key]*region // in force

	retired  [8][]byte
	retirals int

	err     error // comes after the last message
	evicted bool
	closed  bool
}

type message struct {
	bytes   []byte
	revokes bool
	key     link.Key
}

// room is what a message of n bytes takes of Config.RingBytes. As on shared memory,
// a control message takes none.
func room(n int) int {
	if n <= link.MinRoom {
		return 0
	}
	return n
}

// enter starts a method that needs the engine's lock, and leave ends it.
func (e *end) enter(method string) {
	alone := e.inside.CompareAndSwap(false, true)
	e.pair.mu.Lock()
	if !alone {
		e.pair.fault("%s ran beside another call", method)
	}
	if e.closed {
		e.pair.fault("%s after Close", method)
	}
}

func (e *end) leave() {
	e.pair.mu.Unlock()
	e.inside.Store(false)
}

func (e *end) notify() {
	if e.armed = 0; e.handler != nil {
		e.pair.later(e.handler.Notify)
	}
}

// announce tells those who wait for any of w.
func (e *end) announce(w link.Want) {
	if e.sleepFor&w != 0 {
		e.rouse()
	}
	if e.armed&w != 0 || e.pair.mischief() {
		e.notify()
	}
}

func (e *end) finish(cause error) {
	if e.err == nil {
		e.err = cause
		if e.announce(link.Message | link.Room); e.pair.cfg.Remote {
			e.notify()
		}
	}
}

func (e *end) ready(w link.Want) bool {
	return w&link.Message != 0 && len(e.arrived) > 0 || w&link.Room != 0 && !e.refused || e.err != nil
}

func (e *end) Start(h link.Handler) {
	e.enter("Start")
	defer e.leave()
	if e.handler != nil {
		e.pair.fault("a second Start")
	}
	e.handler = h
	if e.nudged || e.pair.cfg.Remote && len(e.arrived) > 0 {
		e.notify()
	}
}

// refuse makes believe, now and then, that there is no room for a moment.
func (e *end) refuse() bool {
	p := e.pair
	if !p.mischief() {
		return false
	}
	e.refused = true
	p.later(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		e.makeRoom()
	})
	return true
}

func (e *end) makeRoom() {
	e.refused = false
	e.announce(link.Room)
}

func (e *end) Reserve(n int) []byte {
	e.enter("Reserve")
	defer e.leave()
	p := e.pair
	e.retire(e.reserved)
	e.reserved = nil
	if e.err != nil || e.refuse() {
		return nil
	}
	if n > link.MinRoom && p.mischief() {
		n = link.MinRoom + p.rng.IntN(n-link.MinRoom)
	}
	if p.cfg.RingBytes > 0 && e.ringUsed+room(n) > p.cfg.RingBytes {
		e.refused = true
		return nil
	}
	e.reserved = make([]byte, n)
	return e.reserved
}

func (e *end) Commit(n int, more bool) {
	e.enter("Commit")
	defer e.leave()
	e.commit(n, more, message{})
}

func (e *end) commit(n int, more bool, m message) {
	if e.reserved == nil || n > len(e.reserved) {
		e.pair.fault("committed %d bytes of a reservation of %d", n, len(e.reserved))
		return
	}
	m.bytes = bytes.Clone(e.reserved[:n])
	e.retire(e.reserved)
	e.reserved = nil
	e.ringUsed += room(n)
	e.usable = len(e.ring)
	e.held = append(e.held, func() { e.peer.arrive(m) })
	if !more {
		e.flush()
	}
}

func (e *end) Flush() {
	e.enter("Flush")
	defer e.leave()
	e.flush()
}

func (e *end) flush() {
	for _, f := range e.held {
		e.post(f)
	}
	e.held = nil
}

func (e *end) arrive(m message) {
	p, at := e.pair, len(e.arrived)
	switch {
	case e.closed || e.err != nil:
		return
	case at >= e.usable:
		p.fault("credit overrun: a message found no buffer")
		p.sever(syscall.ECONNRESET)
		return
	case len(m.bytes) > e.ring[at]:
		p.fault("a message of %d bytes found a buffer of %d", len(m.bytes), e.ring[at])
		p.sever(syscall.ECONNRESET)
		return
	case m.revokes && !e.revoke(m.key):
		return
	}
	e.arrived = append(e.arrived, m)
	e.announce(link.Message)
	if p.cfg.Remote && !e.spinning {
		e.notify()
	}
}

func (e *end) Next() ([]byte, error) {
	e.enter("Next")
	defer e.leave()
	if len(e.arrived) == 0 {
		return nil, e.err
	}
	m := e.arrived[0]
	e.arrived, e.ring, e.lent = e.arrived[1:], e.ring[1:], append(e.lent, m)
	e.usable--
	return m.bytes, nil
}

func (e *end) Release(n int) {
	e.enter("Release")
	defer e.leave()
	if n > len(e.lent) {
		e.pair.fault("released %d of %d buffers", n, len(e.lent))
		return
	}
	for _, m := range e.lent[:n] {
		e.peer.ringUsed -= room(len(m.bytes))
		e.retire(m.bytes)
		e.ring = append(e.ring, e.size)
	}
	e.lent, e.nudged = e.lent[n:], false
	if e.pair.cfg.RingBytes > 0 {
		e.peer.makeRoom()
	}
}

func (e *end) Posted() int {
	e.enter("Posted")
	defer e.leave()
	return len(e.ring)
}

func (e *end) RecvSize() int {
	e.enter("RecvSize")
	defer e.leave()
	if len(e.ring) == 0 {
		return e.size
	}
	return e.ring[0]
}

func (e *end) Pressure() link.Pressure {
	e.enter("Pressure")
	defer e.leave()
	switch {
	case e.evicted:
		return link.Urgent
	case e.nudged:
		return link.PeerWaiting
	}
	return link.Relaxed
}

func (e *end) Nudge() {
	e.enter("Nudge")
	defer e.leave()
	if !e.pair.cfg.Remote {
		e.post(func() {
			e.peer.nudged = true
			e.peer.notify()
		})
	}
}

func (e *end) PrepareSpin(w link.Want) bool {
	e.enter("PrepareSpin")
	defer e.leave()
	if e.spinning {
		e.pair.fault("two spinners")
	}
	e.spinning, e.spinFor = e.pair.rng.IntN(2) == 0, w
	return e.spinning
}

func (e *end) Spin() {
	p := e.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	for turn := 0; turn < 3 && !e.ready(e.spinFor); turn++ {
		p.mu.Unlock()
		runtime.Gosched()
		p.mu.Lock()
	}
	if !e.spinning || e.closed {
		p.fault("Spin unprepared, or after Close")
	}
	e.spinning = false
	// The spinner is trusted with one message only.
	if p.cfg.Remote && len(e.arrived)+len(e.lent) > 1 {
		e.notify()
	}
}

func (e *end) Arm(w link.Want) bool {
	e.enter("Arm")
	defer e.leave()
	if e.ready(w) {
		return false
	}
	e.armed |= w
	return true
}

func (e *end) Memory() int {
	e.enter("Memory")
	defer e.leave()
	return e.pair.cfg.Buffers * e.size
}

func (e *end) Close(how link.End) {
	e.enter("Close")
	defer e.leave()
	p := e.pair
	if e.spinning || e.alarm != nil || e.regions != [2]*region{} {
		p.fault("Close while the link is in use")
	}
	e.flush()
	var cause error = syscall.ECONNRESET
	if how == link.Graceful && !p.cfg.Remote {
		cause = io.EOF
	}
	if how == link.Abandon && p.cfg.Remote {
		e.wire = e.wire[:p.rng.IntN(len(e.wire)+1)]
	}
	if e.err != nil {
		e.peer.finish(syscall.ECONNRESET)
	}
	e.post(func() { e.peer.finish(cause) })
	e.closed = true
	e.retire(e.reserved)
	for _, m := range e.lent {
		e.retire(m.bytes)
	}
}
