package stream

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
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

// Tests replace this.
var overloaded = host.Overloaded

// pairing decides when to try for a link. Only traffic on the anchor starts an
// attempt, so an idle stream costs nothing.
type pairing struct {
	born         time.Time
	calls, bytes int
	deferrals    int

	cancel  context.CancelFunc // of the attempt that is running
	stopped bool
	down    bool  // by an operator
	untold  error // why it has stopped, which matters only if the connection goes on
	notTill time.Time
	pause   time.Duration
	hold    time.Duration

	tuning Tuning
}

func (p *pairing) stop() {
	if p.stopped = true; p.cancel != nil {
		p.cancel()
	}
}

func (p *pairing) linkFailed(age time.Duration, moves config.Moves) {
	if moves == config.MoveAtRandom {
		return
	}
	if age >= steadyAge {
		p.hold = 0
	}
	p.hold = min(max(2*p.hold, firstHold), lastHold)
	p.notTill = time.Now().Add(p.hold)
}

// noteTraffic counts a call that moved n bytes on the anchor.
func (s *Stream) noteTraffic(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.pairing
	if p.untold != nil {
		s.stayed(p.untold)
		p.untold = nil
	}
	if p.stopped || p.down || p.cancel != nil || s.leg != nil && s.leg.cause == nil {
		return
	}
	p.calls, p.bytes = min(p.calls+1, livelyCalls), min(p.bytes+n, livelyBytes)
	now := time.Now()
	lively := p.calls == livelyCalls || p.bytes == livelyBytes || now.Sub(p.born) >= livelyAge
	if lively && p.deferrals < maxDeferrals && p.notTill.IsZero() && overloaded() {
		p.born, p.calls, p.bytes, lively = now, 0, 0, false
		p.deferrals++
	}
	if !lively && s.config.Settings.Moves == config.MoveWhenLively || now.Before(p.notTill) {
		return
	}
	if s.checkWay(); !p.stopped {
		ctx, cancel := context.WithTimeout(context.Background(), attemptLimit)
		p.cancel = cancel
		go s.attempt(ctx)
	}
}

// checkWay runs Config.Check, once. The caller holds mu.
func (s *Stream) checkWay() {
	check := s.config.Check
	if check == nil || s.closed.Load() {
		return
	}
	s.config.Check = nil
	if obstacle := check(); obstacle != nil {
		// A connection that is over may have no other end left to find.
		if at, err := host.TCPOffsets(s.raw, s.config.Dialed); err == nil && (!at.Ended || !at.PeerEnded) {
			s.pairing.stop()
			s.stayed(obstacle)
		}
	}
}

// errLegInUse says that the last link's bytes have not all been read.
var errLegInUse = errors.New("the last link is still in use")

func (s *Stream) attempt(ctx context.Context) {
	err := s.pair(ctx)
	peerLeft := s.peerLeft(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.pairing
	p.cancel()
	p.cancel = nil
	var pause time.Duration
	switch {
	case err == nil:
		p.pause = 0
		return
	case p.stopped:
		return
	case errors.Is(err, errLegInUse), errors.Is(err, errCutOff) && s.config.Settings.Moves == config.MoveAtRandom:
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
		s.countStay(causeUnfinished)
	} else {
		s.stayed(err)
	}
}

// peerLeft reports whether an attempt has failed only because the connection is
// ending. Nothing stood in the link's way then, so the chosen path is unchanged.
func (s *Stream) peerLeft(failure error) bool {
	if _, obstacle := errors.AsType[*config.Unavailable](failure); failure == nil || obstacle {
		return false
	}
	at, err := host.TCPOffsets(s.raw, s.config.Dialed)
	return err == nil && at.PeerEnded
}

func (s *Stream) pair(ctx context.Context) error {
	s.catchUp()
	s.mu.Lock()
	s.review()
	inUse, onProbation := s.leg != nil, s.pairing.hold > 0
	s.mu.Unlock()
	if inUse {
		return errLegInUse
	}
	m, err := s.meet(ctx)
	if err != nil {
		return err
	}
	l, err := s.attach(m)
	if err != nil {
		return err
	}
	if s.config.Greeted {
		err = s.prove(ctx, l, m.Binding)
	}
	if err == nil && m.Proven != nil {
		m.Proven()
	}
	if err == nil && onProbation {
		l.probe(true)
		err = sleep(ctx, probation)
		l.probe(false)
	}
	if err == nil {
		err = s.sayReady(ctx, l, m.Hints)
	}
	if err != nil {
		// The peer has not been asked to move, so the link carries nothing.
		s.mu.Lock()
		l.carrier.Cut(err)
		s.review()
		s.mu.Unlock()
	}
	return err
}

func (s *Stream) meet(ctx context.Context) (Meeting, error) {
	for pause := firstKnock; ; pause *= 2 {
		m, err := s.config.Way.Meet(ctx)
		if !errors.Is(err, ErrNotYet) || 2*pause > knockFor || sleep(ctx, pause) != nil {
			return m, err
		}
	}
}

// attach makes m the stream's leg, which neither direction may use yet.
func (s *Stream) attach(m Meeting) (*leg, error) {
	l := &leg{
		transport: s.config.Way.Transport(), adapter: m.Adapter, hear: m.Hear,
		changed: make(chan struct{}, 1), since: time.Now(),
	}
	if _, l.remote = m.Link.(link.Remote); s.config.Greeted {
		l.proofs = make(chan link.Note, 2)
	}
	settings := *s.config.Settings
	settings.Carry = func(c link.Carrier) func() {
		l.carrier = c
		return func() { s.onChange(l) }
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l.conn = sdp.Open(m.Link, m.Ours, m.Theirs, &settings)
	err := net.ErrClosed
	if !s.pairing.stopped {
		err = l.watch.start(s.raw, func() { s.onAnchorEvent(l) })
	}
	if err != nil {
		go l.conn.Close() //nolint:errcheck // nothing depends on it
		return nil, err
	}
	s.leg = l
	s.pairing.tuning.apply(l)
	_ = l.conn.SetReadDeadline(s.reading.at)
	_ = l.conn.SetWriteDeadline(s.writing.at)
	if s.readShut {
		_ = l.conn.CloseRead()
	}
	if s.writeShut || s.anchorShut {
		s.endDirection(l)
	}
	s.review()
	return l, nil
}

// sayReady lets both directions use the link.
func (s *Stream) sayReady(ctx context.Context, l *leg, hints [][32]byte) error {
	err := s.whenSent(ctx, l, func() bool {
		s.gate.Lock()
		defer s.gate.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.pairing.stopped || s.pairing.down || s.leg != l {
			return false
		}
		// A Read that is under way looks at the guard when it has its bytes.
		l.ready = true
		s.updateGuard()
		if l.ready = l.carrier.SendNote(link.Note{Kind: noteReady}); l.ready {
			s.invited.Store(l.invited && !l.outDone)
			s.history.why = nil
			l.passHints()
		}
		s.review()
		return l.ready
	})
	if err != nil {
		return err
	}
	for _, hint := range hints {
		// This link works without them.
		_ = s.whenSent(ctx, l, func() bool { return l.carrier.SendNote(link.Note{Kind: noteHint, Data: hint}) })
	}
	if s.config.Settings.Moves == config.MoveAtRandom {
		s.recallAtRandom(l)
	}
	return nil
}

func (s *Stream) recallAtRandom(l *leg) {
	longest := 20 * time.Millisecond
	if l.remote {
		longest = time.Second
	}
	time.AfterFunc(rand.N(longest>>rand.N(8)), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.leg == l && !s.closed.Load() && !s.recall(l, errForced) {
			s.recallAtRandom(l)
		}
	})
}

var errCutOff = errors.New("the link ended before it was used")

// whenSent repeats send, which sends a note if the link has room for it.
func (s *Stream) whenSent(ctx context.Context, l *leg, send func() bool) error {
	for pause := firstKnock; !send(); pause = min(2*pause, lastTick) {
		if l.carrier.State().Gone {
			return errCutOff
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
	return nil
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
