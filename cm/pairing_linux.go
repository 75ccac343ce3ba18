package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
	"github.com/sdpnet/sdpnet/sdp"
)

// An anchor is one end of a TCP connection that may get a link.
type anchor struct {
	conn          stream.Anchor
	socket        syscall.RawConn
	local, remote netip.AddrPort
	cfg           *config.Config
}

func newAnchor(c stream.Anchor, cfg *config.Config) anchor {
	socket, _ := c.SyscallConn() // fails only for a nil connection
	return anchor{c, socket, host.AddrPort(c.LocalAddr()), host.AddrPort(c.RemoteAddr()), cfg}
}

// A way makes links to the other end of one anchor.
type way interface {
	// meet makes one attempt. Unless cold is set, it may use only a trunk that is there.
	meet(ctx context.Context, cold bool) (meeting, error)
}

// A meeting is a link whose handshake is done.
type meeting struct {
	link         link.Link
	ours, theirs sdp.Hello
	adapter      string

	// binding names the link as both of its ends see it, and as those of a relay cannot.
	binding []byte

	hints [][32]byte // for the peer

	// judged, unless it is nil, is given the outcome of the proof, and the peer's hints.
	judged func(err error, hints [][32]byte)
}

// These say when to try again. After any other error the pause grows.
var (
	errNotYet     = errors.New("the peer is not waiting for a link") // in a moment
	errNobodyCame = errors.New("the peer has not asked for a link")  // at once
	errOthersWait = errors.New("enough other connections are waiting for their peers")
	errNoTrunk    = errors.New("no trunk leads to the peer") // once a new one has been paid for
)

const (
	// An attempt that finds the peer not yet ready repeats after firstKnock, and then
	// after longer each time, up to lastKnock.
	firstKnock = 200 * time.Microsecond
	lastKnock  = 500 * time.Millisecond

	// waitFor is how long one attempt waits for the peer, and attemptLimit bounds the whole.
	waitFor      = 3 * time.Second
	attemptLimit = 30 * time.Second

	// The pause after a failed attempt doubles from the first of these to the last.
	firstPause = 250 * time.Millisecond
	lastPause  = 16 * time.Second

	// After a link has failed, the stream stays on TCP for firstHold, and for twice as
	// long after each link that did not last steadyAge. The next link must then work for
	// probation before it is used.
	firstHold = 2 * time.Second
	lastHold  = 5 * time.Minute
	steadyAge = time.Minute
	probation = time.Second
)

// A phase is how far a pairing has come.
//
//	idle -> searching -> proving -> linked -> idle
//
// A link that arrives on a trunk leads from the first two to proving. A failure leads back
// to idle, and any phase can lead to stopped.
type phase uint8

const (
	idle phase = iota
	searching
	proving
	linked
	stopped
)

// A pairing gets links for one end of an anchored stream. Only traffic on the anchor, or
// the peer, starts an attempt, so an idle stream costs nothing.
type pairing struct {
	anchor
	transport config.Transport
	dialed    bool
	way       way
	stream    *stream.Stream

	greeting interface { // nil if the kernel vouches for the links
		settle() error
		prove(ctx context.Context, p *proof) error
	}

	server *server    // at a dialer on shared memory
	key    *anchorKey // at an acceptor on shared memory, under which trunks find it

	mu      sync.Mutex
	phase   phase
	attempt *attempt // the one that is running
	pace    pace
	listed  bool // among the acceptors

	refusedAt         int64 // the work at the last errNoTrunk
	notTill, linkedAt time.Time
	pause, hold       time.Duration

	causes
}

type attempt struct {
	ctx         context.Context
	cancel      context.CancelFunc
	onProbation bool
}

// open returns the stream, which owns the connection.
func (p *pairing) open() *stream.Stream {
	p.pace = pace{since: time.Now(), lively: p.cfg.Moves != config.MoveWhenLively}
	return stream.New(p.conn, stream.Config{Settings: p.cfg, Socket: p.socket, Dialed: p.dialed, Pairing: p})
}

// Transport implements stream.Pairing, as do the other exported methods.
func (p *pairing) Transport() config.Transport { return p.transport }

func (p *pairing) Begin(s *stream.Stream) {
	p.stream = s
	p.mu.Lock()
	eager := p.pace.lively
	p.listIfAskable()
	p.mu.Unlock()
	if eager {
		p.Traffic(0)
	}
}

// listIfAskable lets trunks find an acceptor, once the process has any or is about to. The
// caller holds mu.
func (p *pairing) listIfAskable() {
	if p.key != nil && !p.listed && (p.attempt != nil || chargedTrunks.Load() > 0) {
		p.listed = true
		acceptors.add(p)
	}
}

func (p *pairing) Traffic(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.untold != nil {
		p.stayed(p.untold)
		p.untold = nil
	}
	if p.phase == stopped {
		return
	}
	p.listIfAskable()
	now := time.Now()
	work := p.pace.add(n, now)
	if p.phase != idle || now.Before(p.notTill) {
		return
	}
	due, cold, once := p.pace.paysForAnyMove(), true, false
	switch {
	case due:
	case p.server != nil:
		due, cold = p.server.due(p.pace.work, work, p.refusedAt)
	case p.transport == config.SHM:
		due, once = p.pace.work >= max(knockWork, 2*p.refusedAt), true
	default:
		due = p.pace.work >= coldWork
	}
	if due {
		a := p.begin(searching)
		p.listIfAskable()
		go p.search(a, cold, once)
	}
}

// begin starts an attempt, in place of any other. The caller holds mu.
func (p *pairing) begin(first phase) *attempt {
	p.enter(first)
	p.attempt = &attempt{onProbation: p.hold > 0}
	p.attempt.ctx, p.attempt.cancel = context.WithTimeout(context.Background(), attemptLimit)
	return p.attempt
}

// enter ends the attempt that is running. The caller holds mu.
func (p *pairing) enter(next phase) {
	if p.attempt != nil {
		p.attempt.cancel()
	}
	if p.phase != idle && p.phase != stopped {
		openLinks.Add(-1)
	}
	if next != idle && next != stopped {
		openLinks.Add(1)
	}
	p.phase, p.attempt = next, nil
}

// expect starts an attempt for a link that the peer offers, unless it refuses that.
func (p *pairing) expect() (*attempt, config.Refusal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch p.phase {
	case idle, searching:
		return p.begin(proving), 0
	case stopped:
		return nil, config.RefusedAddress
	default:
		return nil, config.RefusedBacklog
	}
}

// search runs an attempt. With once, traffic and not a timer brings the next try: a short
// timer slows every round trip of a busy connection on TCP.
func (p *pairing) search(a *attempt, cold, once bool) {
	growth := time.Duration(2)
	if p.transport.Remote() {
		growth = 4 // there each knock makes a queue pair
	}
	m, err := p.way.meet(a.ctx, cold)
	if once && errors.Is(err, errNotYet) {
		err = errNoTrunk
	}
	for pause := firstKnock; errors.Is(err, errNotYet) && pause < lastKnock && sleep(a.ctx, pause) == nil; pause *= growth {
		m, err = p.way.meet(a.ctx, cold)
	}
	if err != nil {
		p.fail(a, err)
		return
	}
	p.complete(a, m)
}

// complete proves a link, and gives it to the stream.
func (p *pairing) complete(a *attempt, m meeting) {
	made, err := p.prove(a, m)
	if err != nil {
		p.fail(a, err)
		return
	}
	p.mu.Lock()
	wanted := p.attempt == a
	if wanted {
		p.enter(linked)
		p.pause, p.why, p.counted, p.linkedAt, p.pace.lively = 0, nil, true, time.Now(), true
	}
	p.mu.Unlock()
	if !wanted {
		drop(made.Leg, net.ErrClosed)
	} else if err := p.stream.Attach(made); err != nil {
		p.fail(nil, err)
	}
}

func (p *pairing) prove(a *attempt, m meeting) (made stream.Meeting, err error) {
	if !m.theirs.Current() {
		m.link.Close(link.Abandon)
		return made, config.RefusedVersion
	}
	made = stream.Meeting{Leg: sdp.OpenLeg(m.link, m.ours, m.theirs, p.cfg), Adapter: m.adapter}
	var hints [][32]byte
	if p.greeting != nil {
		made.Leg.SetKeepAlive(probeEvery)
		defer made.Leg.SetKeepAlive(0)
		proof := newProof(made.Leg, m)
		err = p.greeting.prove(a.ctx, proof)
		hints = proof.theirHints
		if p.dialed {
			made.Received = greetingLen
		} else {
			made.Sent = greetingLen
		}
	}
	if m.judged != nil {
		m.judged(err, hints)
	}
	if err == nil && a.onProbation {
		err = sleep(a.ctx, probation)
	}
	if err != nil {
		drop(made.Leg, err)
	}
	return made, err
}

func drop(leg *sdp.Leg, why error) {
	leg.Cut(why)
	leg.Close()
}

// fail ends an attempt, or with nil a link that the stream has refused.
func (p *pairing) fail(a *attempt, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.attempt != a || a == nil && p.phase != linked {
		return
	}
	p.enter(idle)
	var pause time.Duration
	switch {
	case errors.Is(err, net.ErrClosed):
		p.enter(stopped)
	case errors.Is(err, errNoTrunk):
		p.refusedAt = p.pace.work
	case errors.Is(err, stream.ErrLinkInUse), errors.Is(err, errCutOff) && p.cfg.Moves == config.MoveAtRandom:
		pause = time.Millisecond
	case errors.Is(err, errOthersWait):
		pause = firstPause / 10
	case errors.Is(err, errRedirected), errors.Is(err, host.ErrOtherNamespace), errors.Is(err, config.RefusedVersion):
		p.enter(stopped)
		p.failed(err)
	case errors.Is(err, errNobodyCame):
		p.failed(err)
	default:
		p.pause = min(max(2*p.pause, firstPause), lastPause)
		pause = p.pause
		// A peer that is not ready may only have done less work so far.
		if p.pause > firstPause || !errors.Is(err, errNotYet) && !errors.Is(err, errNotAsked) {
			p.failed(err)
		}
	}
	p.notTill = time.Now().Add(pause)
}

func (p *pairing) LinkEnded(failed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.phase != linked {
		return
	}
	p.enter(idle)
	if failed && p.cfg.Moves != config.MoveAtRandom {
		p.hold = nextHold(p.hold, time.Since(p.linkedAt))
		p.notTill = time.Now().Add(p.hold)
	}
}

// nextHold is the hold after a link has failed at that age.
func nextHold(last, age time.Duration) time.Duration {
	if age >= steadyAge {
		return firstHold
	}
	return min(max(2*last, firstHold), lastHold)
}

func (p *pairing) Settle() error {
	if p.greeting == nil {
		return nil
	}
	return p.greeting.settle()
}

func (p *pairing) Stop() {
	p.mu.Lock()
	was, work, listed := p.phase, p.pace.work, p.listed
	p.countEnd()
	p.enter(stopped)
	p.mu.Unlock()
	if listed {
		acceptors.remove(p)
	}
	if p.server != nil && was != stopped {
		if was == linked {
			work += workOf(p.stream.Status().Counters)
		}
		p.server.ended(work)
	}
}

// workOf is what a link's traffic would have been on TCP.
func workOf(n status.Counters) int64 {
	return int64(max((n.MessagesSent+n.MessagesReceived)*callWork, n.BytesSent+n.BytesReceived))
}

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
