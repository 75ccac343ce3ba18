package anchor

import (
	"context"
	"errors"
	"net"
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

// A Way makes links to the other end of one anchor. One end waits under a name,
// and the other knocks there.
type Way interface {
	Transport() config.Transport

	// Meet makes one attempt. Calls do not overlap. The context ends with the
	// stream, and limits the attempt.
	Meet(ctx context.Context) (Meeting, error)
}

// Meeting is a link whose handshake is done.
type Meeting struct {
	Link         link.Link
	Ours, Theirs sdp.Hello
	Adapter      string

	// Binding names the link as both of its ends see it, and as those of a relay
	// cannot. It is used if the stream is Greeted.
	Binding []byte

	// Proven, unless it is nil, is called once the peer has been.
	Proven func()

	// Hints are passed to the peer's Hear, once each end has proven itself. Hear
	// must not block.
	Hints [][32]byte
	Hear  func(hint [32]byte)
}

// A Way wraps these in its errors to say when to try again. After any other error
// the stream pauses, for longer each time.
var (
	// ErrNotYet says that nobody waited where we knocked, as when the peer is a
	// moment behind us.
	ErrNotYet = errors.New("the peer is not waiting for a link")

	// ErrNobodyCame says that we have waited for a while, and can wait again at once.
	ErrNobodyCame = errors.New("the peer has not asked for a link")

	// ErrNever says that no attempt can succeed.
	ErrNever = errors.New("this connection cannot have a link")
)

const (
	// A connection is worth a link once it has made this many Reads and Writes, or
	// moved this many bytes, or still moves any at this age. By then a link's set-up
	// is a small part of what the connection has cost.
	livelyCalls = 16
	livelyBytes = 128 << 10
	livelyAge   = time.Second

	// On an overloaded host a set-up holds up a long queue of others, so there a
	// connection must show life up to this many more times.
	maxDeferrals = 15

	// An attempt knocks after firstKnock, and twice as long each time, for knockFor.
	firstKnock = 100 * time.Microsecond
	knockFor   = time.Second

	attemptLimit = 30 * time.Second

	// The pause after a failed attempt doubles from the first of these to the last.
	firstPause = 250 * time.Millisecond
	lastPause  = 16 * time.Second

	// After a link has failed, the stream stays on TCP for firstHold, and for twice
	// as long after each link that did not last steadyAge. The next link must then
	// work for probation before it is used.
	firstHold = 2 * time.Second
	lastHold  = 5 * time.Minute
	steadyAge = time.Minute
	probation = time.Second
)

// Config describes one end of an anchor.
type Config struct {
	Settings *config.Config
	Way      Way
	Dialed   bool
	Greeted  bool         // the kernel cannot vouch for the Way's links
	Doubt    error        // why the stream may have no link
	Check    func() error // why it can never have one; called once the answer matters
}

// pairing decides when to try for a link. Only traffic on the anchor starts an
// attempt, so an idle stream costs nothing.
type pairing struct {
	Config
	anchor  stream.Anchor
	socket  syscall.RawConn
	stream  *stream.Stream
	greeter *greeter
	greeted *greeted

	mu               sync.Mutex
	born, linkedAt   time.Time
	calls, bytes     int
	deferrals        int
	cancel           context.CancelFunc // of the attempt that is running
	stopped, counted bool
	why, untold      error
	notTill          time.Time
	pause            time.Duration
	hold             time.Duration
}

func newStream(a stream.Anchor, cfg Config) *stream.Stream {
	p := &pairing{Config: cfg, anchor: a, socket: socketOf(a), born: time.Now(), why: cfg.Doubt}
	switch {
	case cfg.Greeted && cfg.Dialed:
		p.greeted = &greeted{withdraw: func() error { return errUnsettled }}
		p.greeted.init(a, nil)
		p.greeted.missed, a = p.missed, p.greeted
	case cfg.Greeted:
		p.greeter = &greeter{takeClaim: func() bool { return true }, busy: p.busy}
		p.greeter.init(a, nil)
		p.greeter.missed, a = p.missed, p.greeter
	}
	return stream.New(a, stream.Config{Settings: cfg.Settings, Socket: p.socket, Dialed: cfg.Dialed, Pairing: p})
}

func (p *pairing) Transport() config.Transport { return p.Way.Transport() }

func (p *pairing) Begin(s *stream.Stream) {
	p.stream = s
	if p.Settings.Moves != config.MoveWhenLively {
		p.Traffic(0)
	}
}

func (p *pairing) busy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cancel != nil
}

func (p *pairing) missed(why error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stop()
	if p.Dialed && errors.Is(why, errEndedUngreeted) {
		p.untold = why
	} else if why != nil {
		p.stayed(why)
	}
	if w, ok := p.Way.(interface{ PeerIsPlain() }); ok && errors.Is(why, errNoGreeting) {
		w.PeerIsPlain()
	}
}

func (p *pairing) Settle() error {
	switch {
	case p.greeted != nil:
		return p.greeted.settle()
	case p.greeter != nil:
		return p.greeter.settle()
	}
	return nil
}

func (p *pairing) Stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cancel != nil {
		p.count("the connection ended while its link was being made")
	}
	p.count("the connection ended before a link would have paid")
	p.stop()
}

func (p *pairing) stop() {
	p.stopped = true
	if p.cancel != nil {
		p.cancel()
	}
}

func (p *pairing) Why() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.checkWay()
	return p.why
}

func (p *pairing) LinkEnded(failed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !failed || p.Settings.Moves == config.MoveAtRandom {
		return
	}
	if time.Since(p.linkedAt) >= steadyAge {
		p.hold = 0
	}
	p.hold = min(max(2*p.hold, firstHold), lastHold)
	p.notTill = time.Now().Add(p.hold)
}

func (p *pairing) Traffic(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.untold != nil {
		p.stayed(p.untold)
		p.untold = nil
	}
	if p.stopped || p.cancel != nil {
		return
	}
	p.calls, p.bytes = min(p.calls+1, livelyCalls), min(p.bytes+n, livelyBytes)
	now := time.Now()
	lively := p.calls == livelyCalls || p.bytes == livelyBytes || now.Sub(p.born) >= livelyAge
	if lively && p.deferrals < maxDeferrals && p.notTill.IsZero() && host.Overloaded() {
		p.born, p.calls, p.bytes, lively = now, 0, 0, false
		p.deferrals++
	}
	if !lively && p.Settings.Moves == config.MoveWhenLively || now.Before(p.notTill) {
		return
	}
	if p.checkWay(); !p.stopped {
		ctx, cancel := context.WithTimeout(context.Background(), attemptLimit)
		p.cancel = cancel
		go p.attempt(ctx, p.hold > 0)
	}
}

func (p *pairing) checkWay() {
	check := p.Check
	if check == nil || p.stopped {
		return
	}
	p.Check = nil
	if obstacle := check(); obstacle != nil {
		// A connection that is over may have no other end left to find.
		if at, err := host.TCPOffsets(p.socket, p.Dialed); err == nil && (!at.Ended || !at.PeerEnded) {
			p.stop()
			p.stayed(obstacle)
		}
	}
}

func (p *pairing) attempt(ctx context.Context, onProbation bool) {
	err := p.pair(ctx, onProbation)
	peerLeft := p.peerLeft(err)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancel()
	p.cancel = nil
	var pause time.Duration
	switch {
	case err == nil:
		p.pause, p.why, p.counted, p.linkedAt = 0, nil, true, time.Now()
		return
	case p.stopped, errors.Is(err, net.ErrClosed):
		return
	case errors.Is(err, stream.ErrLinkInUse), errors.Is(err, errNotAsked), errors.Is(err, errCutOff) && p.Settings.Moves == config.MoveAtRandom:
		p.notTill = time.Now().Add(time.Millisecond)
		return
	case errors.Is(err, ErrNever):
		p.stop()
	case !errors.Is(err, ErrNobodyCame):
		p.pause = min(max(2*p.pause, firstPause), lastPause)
		pause = p.pause
	}
	if next := time.Now().Add(pause); next.After(p.notTill) {
		p.notTill = next
	}
	if peerLeft {
		p.count("the connection ended while its link was being made")
	} else {
		p.stayed(err)
	}
}

func (p *pairing) peerLeft(failure error) bool {
	if _, obstacle := errors.AsType[*config.Unavailable](failure); failure == nil || obstacle {
		return false
	}
	at, err := host.TCPOffsets(p.socket, p.Dialed)
	return err == nil && at.PeerEnded
}

func (p *pairing) pair(ctx context.Context, onProbation bool) error {
	m, err := p.meet(ctx)
	if err != nil {
		return err
	}
	if !m.Theirs.Current() {
		m.Link.Close(link.Abandon)
		return config.RefusedVersion
	}
	made := stream.Meeting{Leg: sdp.OpenLeg(m.Link, m.Ours, m.Theirs, p.Settings), Adapter: m.Adapter}
	made.Leg.SetKeepAlive(probeEvery)
	proof := newProof(made.Leg, m.Binding)
	switch {
	case p.greeted != nil:
		made.Received, err = greetingLen, proof.asDialer(ctx, p.greeted, m.Hints)
	case p.greeter != nil:
		made.Sent, err = greetingLen, proof.asAcceptor(ctx, p.greeter)
	}
	if err == nil && onProbation {
		err = sleep(ctx, probation)
	}
	if err != nil {
		made.Leg.Cut(err)
		made.Leg.Close()
		return err
	}
	if m.Proven != nil {
		m.Proven()
	}
	for _, hint := range proof.hints {
		if m.Hear != nil {
			m.Hear(hint)
		}
	}
	made.Leg.SetKeepAlive(0)
	return p.stream.Attach(made)
}

func (p *pairing) meet(ctx context.Context) (Meeting, error) {
	for pause := firstKnock; ; pause *= 2 {
		m, err := p.Way.Meet(ctx)
		if !errors.Is(err, ErrNotYet) || 2*pause > knockFor || sleep(ctx, pause) != nil {
			return m, err
		}
	}
}

func (p *pairing) count(cause string) {
	if !p.counted {
		p.counted = true
		status.StayedOnTCP.Add(status.Cause{cause})
	}
}

func (p *pairing) stayed(why error) {
	if _, ok := errors.AsType[*config.Unavailable](why); !ok {
		why = &config.Unavailable{Cause: "no link could be made", Err: why}
	}
	p.count(why.Error())
	if log := p.Settings.Log; log != config.Silent && (p.why == nil || errors.Is(p.why, p.Doubt)) {
		go log.Debug("sdpnet: staying on TCP", "local", p.anchor.LocalAddr(), "remote", p.anchor.RemoteAddr(), "cause", why.Error())
	}
	p.why = why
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
