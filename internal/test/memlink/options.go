package memlink

import (
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// dressed returns e with the optional interfaces that the Config names. One
// that sleeps is like shared memory, and has no others. One that is direct is like
// RDMA, and has all the others.
func (e *end) dressed() link.Link {
	switch cfg := &e.pair.cfg; {
	case cfg.Sleeper:
		return struct {
			*end
			sleeper
		}{e, sleeper{e}}
	case cfg.Direct != nil:
		return struct {
			*end
			remote
			grower
			direct
		}{e, remote{e}, grower{e}, direct{e}}
	case cfg.Remote && cfg.GrowTo > 0:
		return struct {
			*end
			remote
			grower
		}{e, remote{e}, grower{e}}
	case cfg.Remote:
		return struct {
			*end
			remote
		}{e, remote{e}}
	case cfg.GrowTo > 0:
		return struct {
			*end
			grower
		}{e, grower{e}}
	}
	return e
}

type remote struct{ e *end }

func (r remote) SetKeepAlive(idle time.Duration) {
	r.e.enter("SetKeepAlive")
	defer r.e.leave()
	r.e.keepAlive = idle
}

func (r remote) Seal() link.Ticket {
	e := r.e
	e.enter("Seal")
	defer e.leave()
	e.flush()
	e.sealed++
	ticket := e.sealed
	// The acknowledgement is a step of its own, so that a break can lose it.
	e.post(func() {
		if e.peer.err == nil && !e.peer.closed && !e.losesAcks {
			e.peer.post(func() {
				if e.err == nil {
					e.reached = ticket
					e.makeRoom()
				}
			})
		}
	})
	return ticket
}

func (r remote) Reached(t link.Ticket) bool {
	e := r.e
	e.pair.mu.Lock()
	defer e.pair.mu.Unlock()
	e.refused = e.refused || e.reached < t
	return e.reached >= t
}

func (r remote) ReleaseNewest() {
	e := r.e
	e.pair.mu.Lock()
	if last := len(e.lent) - 1; last > 0 {
		e.lent = append([]message{e.lent[last]}, e.lent[:last]...)
	}
	e.pair.mu.Unlock()
	e.Release(1)
}

func (remote) Poll()         {}
func (remote) Slowness() int { return 1 }

func (r remote) Fail(err error) {
	e := r.e
	e.enter("Fail")
	defer e.leave()
	e.wire = e.wire[:e.pair.rng.IntN(len(e.wire)+1)]
	e.post(func() { e.peer.finish(syscall.ECONNRESET) })
	e.finish(err)
}

type grower struct{ e *end }

func (g grower) Grow(size int) int {
	e := g.e
	e.enter("Grow")
	defer e.leave()
	if !e.pair.mischief() {
		e.size = max(e.size, min(size, e.pair.cfg.GrowTo))
	}
	return e.size
}

type sleeper struct{ e *end }

func (s sleeper) PrepareSleep(w link.Want) bool {
	e := s.e
	e.enter("PrepareSleep")
	defer e.leave()
	if e.alarm != nil {
		e.pair.fault("two sleepers")
	}
	if e.pair.mischief() {
		return false
	}
	e.alarm, e.sleepFor = make(chan struct{}, 1), w
	if e.ready(w) {
		e.rouse()
	}
	return true
}

func (s sleeper) Sleep() {
	e, p := s.e, s.e.pair
	p.mu.Lock()
	alarm := e.alarm
	p.mu.Unlock()
	<-alarm
	p.mu.Lock()
	e.alarm, e.sleepFor = nil, 0
	p.mu.Unlock()
}

func (s sleeper) Wake() {
	s.e.enter("Wake")
	defer s.e.leave()
	s.e.rouse()
}

func (e *end) rouse() {
	select {
	case e.alarm <- struct{}{}:
	default:
	}
}
