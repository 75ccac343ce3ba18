package memlink

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// Config describes both ends of a link. The zero value is a prompt and reliable
// link with the smallest ring and buffers that the engine accepts.
type Config struct {
	Seed uint64

	Buffers  int // of each end
	RecvSize int

	// GrowTo makes the link a link.Grower, whose buffers reach that size.
	GrowTo int

	// RingBytes limits the bytes that an end has sent and its peer not released,
	// as shared memory does. A message that does not fit is refused whole.
	RingBytes int

	// Remote makes it a link.Remote that behaves as RDMA does: it carries no
	// Nudge, and never ends with io.EOF.
	Remote bool

	// Sleeper makes it a link.Sleeper.
	Sleeper bool

	// Direct makes it a link.Direct with those abilities. Cached answers for it,
	// and each registration takes RegisterTime, or fails if Unpinnable is set.
	Direct       *link.Abilities
	Cached       func([]byte) bool
	RegisterTime time.Duration
	Unpinnable   bool

	// Delay is the longest that a message or a notification is held up.
	Delay time.Duration

	// Mischief is the chance of each refusal, short buffer and needless wake-up.
	Mischief float64

	// BreakAt is the step at which the link fails. Zero is never.
	BreakAt int
}

// maxSteps is far more than any test takes.
const maxSteps = 5_000_000

// Pair is the two ends of a link.
type Pair struct {
	cfg  Config
	ends [2]*end

	mu     sync.Mutex // guards the rest, and both ends
	rng    *rand.Rand
	steps  int
	faults []error

	lastKey      link.Key
	accessErrors int
}

// New makes a link.
func New(cfg Config) *Pair {
	cfg.Buffers = cmp.Or(cfg.Buffers, link.MinBuffers)
	cfg.RecvSize = cmp.Or(cfg.RecvSize, link.MinRoom)
	p := &Pair{cfg: cfg, rng: rand.New(rand.NewPCG(cfg.Seed, 0))}
	for i := range p.ends {
		e := &end{pair: p, size: cfg.RecvSize, usable: cfg.Buffers, keys: map[link.Key]*region{}}
		for range cfg.Buffers {
			e.ring = append(e.ring, cfg.RecvSize)
		}
		p.ends[i] = e
	}
	p.ends[0].peer, p.ends[1].peer = p.ends[1], p.ends[0]
	return p
}

// End returns end 0 or 1, with the optional interfaces that the Config names.
func (p *Pair) End(i int) link.Link { return p.ends[i].dressed() }

// Steps counts the messages and other requests that both ends have made.
func (p *Pair) Steps() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.steps
}

// Break fails the link now. What is in flight is lost.
func (p *Pair) Break() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sever(syscall.ETIMEDOUT)
}

// LoseAcks has end i hear no more that its messages have arrived, though they do.
func (p *Pair) LoseAcks(i int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ends[i].losesAcks = true
}

// Evict is Break for a device that wants its buffers back.
func (p *Pair) Evict() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sever(syscall.ENETDOWN)
	for _, e := range p.ends {
		e.evicted = true
		e.notify()
	}
}

// Closed reports whether end i has been given back.
func (p *Pair) Closed(i int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ends[i].closed
}

// KeepAlive returns what end i was last told by SetKeepAlive.
func (p *Pair) KeepAlive(i int) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ends[i].keepAlive
}

// Faults returns the ways in which the engine has broken the contract, or nil.
func (p *Pair) Faults() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.ends {
		for _, b := range e.retired {
			e.checkPoison(b)
		}
	}
	return errors.Join(p.faults...)
}

func (p *Pair) fault(format string, args ...any) {
	if len(p.faults) < 8 {
		p.faults = append(p.faults, fmt.Errorf(format, args...))
	}
}

func (p *Pair) step() {
	p.steps++
	if p.steps == maxSteps {
		p.fault("still busy after %d steps", maxSteps)
	}
	if p.steps == p.cfg.BreakAt || p.steps == maxSteps {
		p.sever(syscall.ECONNRESET)
	}
}

func (p *Pair) sever(cause error) {
	for _, e := range p.ends {
		e.wire = nil
		e.finish(cause)
	}
}

func (p *Pair) mischief() bool { return p.cfg.Mischief > 0 && p.rng.Float64() < p.cfg.Mischief }

// delay is mostly short, so that a long one overtakes much.
func (p *Pair) delay() time.Duration {
	if p.cfg.Delay == 0 || p.rng.IntN(2) == 0 {
		return 0
	}
	return time.Duration(p.rng.Int64N(int64(p.cfg.Delay))) >> p.rng.IntN(8)
}

// later runs f on another goroutine, with no lock held.
func (p *Pair) later(f func()) {
	if d := p.delay(); d > 0 {
		time.AfterFunc(d, f)
	} else {
		go f()
	}
}

// post puts f on the wire behind what e has sent so far. It runs under Pair.mu
// when it arrives, unless the link breaks first.
func (e *end) post(f func()) {
	p := e.pair
	if p.step(); e.err != nil {
		return
	}
	if p.cfg.Delay == 0 {
		f()
		return
	}
	e.wire = append(e.wire, f)
	if !e.pumping {
		e.pumping = true
		p.later(e.pump)
	}
}

func (e *end) pump() {
	p := e.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	for n := 1 + p.rng.IntN(4); n > 0 && len(e.wire) > 0; n-- {
		f := e.wire[0]
		e.wire = e.wire[1:]
		f()
	}
	if e.pumping = len(e.wire) > 0; e.pumping {
		p.later(e.pump)
	}
}

const poison = 0xdb

// retire poisons a buffer that is no longer lent, and watches it for a while.
func (e *end) retire(b []byte) {
	if len(b) == 0 {
		return
	}
	b[0] = poison
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
	slot := &e.retired[e.retirals%len(e.retired)]
	e.retirals++
	e.checkPoison(*slot)
	*slot = b
}

func (e *end) checkPoison(b []byte) {
	if bytes.Count(b, []byte{poison}) != len(b) {
		e.pair.fault("wrote to a buffer that was not lent")
	}
}
