package cm

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

// A move must pay for itself, so a connection waits until it has spent on TCP several
// times what its move will cost. Work is counted in bytes, and a call counts at least as many
// as take TCP about as long.
const (
	callWork = 32 << 10

	// warmWork pays for a link on a trunk that is there. coldWork pays for a new trunk,
	// or for a link over RDMA.
	warmWork = 96 * callWork
	coldWork = 512 * callWork

	// A link on a trunk pays if the connection goes on to do gainfulWork. Once enough of a
	// server's connections in a row have, the next one does not wait. Work beyond that counts
	// toward a new trunk, and a dialer that has paid for one is waiting by knockWork.
	gainfulWork = 64 * callWork
	knockWork   = 80 * callWork
	longRun     = 4

	// A connection that still has traffic at livelyAge hardly notices what a move costs. A
	// slow one gains little, though, and a link takes memory. So only the first few links go
	// to such at once. The rest must do warmWork within that time, or in small calls.
	smallCall = 1 << 10
	livelyAge = time.Second
	fewLinks  = 256

	// Nor does one that has done gainfulWork and is still in use at busyAge.
	busyAge = 100 * time.Millisecond

	// A stream leaves Writes that are far apart on TCP, so a mere heartbeat gets no link.
	burstCalls = 3
	burstTime  = 250 * time.Millisecond
)

// openLinks counts the anchored streams that have a link or are trying for one.
var openLinks atomic.Int64

// A pace counts a connection's work on TCP.
type pace struct {
	since  time.Time
	work   int64 // since then
	large  bool  // a call since then was not small
	old    bool  // it has had a burst past livelyAge, or been busy past busyAge
	lively bool  // it has paid for any move

	burstAt time.Time
	burst   int // calls since then
}

// add counts a call that moved n bytes, and returns its work.
func (p *pace) add(n int, now time.Time) int64 {
	work := max(callWork, int64(n))
	p.work, p.large = p.work+work, p.large || n > smallCall
	if now.Sub(p.burstAt) > burstTime {
		p.burstAt, p.burst = now, 0
	}
	p.burst++
	p.old = p.old || p.burst >= burstCalls && p.work >= gainfulWork && now.Sub(p.since) >= busyAge
	if !p.lively && p.burst >= burstCalls && now.Sub(p.since) >= livelyAge {
		p.old, p.lively = true, p.work >= warmWork
		if !p.lively && p.large {
			p.since, p.work, p.large = now, 0, false
		}
	}
	return work
}

// paysForAnyMove leaves out what the connection may gain from its server's others.
func (p *pace) paysForAnyMove() bool { return p.lively || p.old && openLinks.Load() < fewLinks }

// A realm is where the name of an anchor holds.
type realm struct {
	ns        host.Namespace
	directory bool
}

type serverKey struct {
	realm
	addr netip.AddrPort
}

// A server is what earlier connections have shown of an address that may share memory with us.
type server struct {
	mu     sync.Mutex
	trunks []*trunk // to the processes that have accepted there, the latest first
	unpaid int64    // the work that connections have done for want of one
	tries  int      // for one, so far
	run    int      // connections in a row that did gainfulWork

	hadTrunk   bool
	shares     bool // a link has been proven
	plainUntil time.Time
}

const (
	rememberFor = time.Minute

	triesPerTrunk = 4

	// maxWorkers is how many of a server's trunks a connection asks for its other end.
	maxWorkers = 8

	// reusedLinger is how long a trunk outlasts its last link, if it is not the first that
	// its server has needed.
	reusedLinger = 5 * time.Second
)

var servers cache[serverKey, *server]

func serverAt(r realm, addr netip.AddrPort) *server {
	return servers.update(serverKey{r, addr}, rememberFor, func(s *server) *server {
		if s == nil {
			return new(server)
		}
		return s
	})
}

// due says which moves a connection has paid for, now that its work has grown by more.
// refusedAt is its work when none of the server's trunks led to its other end, or zero.
func (s *server) due(work, more, refusedAt int64) (warm, cold bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if refusedAt < warmWork && len(s.liveTrunks()) > 0 {
		// At the first call the server has hardly accepted, and an early refusal may mean no more.
		return work >= warmWork || s.run == longRun && work > more && refusedAt == 0, false
	}
	if work < gainfulWork {
		return false, false
	}
	// Connections that are each too short for a new trunk pay for one together.
	s.unpaid += more
	if s.unpaid < coldWork {
		return false, false
	}
	// This connection may be about to end, so the next few try too, from their start.
	s.tries++
	if s.tries%triesPerTrunk == 0 {
		s.unpaid = 0
	}
	return true, true
}

// liveTrunks is for a caller that holds mu. The slice is replaced, and never changed.
func (s *server) liveTrunks() []*trunk {
	if slices.ContainsFunc(s.trunks, (*trunk).Retired) {
		s.trunks = slices.DeleteFunc(slices.Clone(s.trunks), (*trunk).Retired)
	}
	return s.trunks
}

func (s *server) knownTrunks() []*trunk {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.liveTrunks()
}

// add records that t's process has knocked for a connection to the server.
func (s *server) add(t *trunk) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if known := s.liveTrunks(); !slices.Contains(known, t) {
		s.trunks, s.unpaid = slices.Concat([]*trunk{t}, known[:min(len(known), maxWorkers-1)]), 0
		t.OnEnd(func() { s.knownTrunks() }) // which lets go of it
		if s.hadTrunk {
			t.SetLinger(reusedLinger)
		}
	}
	s.hadTrunk = true
}

func (s *server) proven() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shares = true
}

// ended records the work that a connection has done in all.
func (s *server) ended(work int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.run = min(s.run+1, longRun)
	if work < gainfulWork {
		s.run = 0
	}
}

func (s *server) hasShared() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shares
}

func (s *server) isPlain() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().Before(s.plainUntil)
}

// provedPlain gives one that has shared another chance, as a service has many backends.
func (s *server) provedPlain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.shares {
		s.plainUntil = time.Now().Add(rememberFor)
	}
	s.shares = false
}
