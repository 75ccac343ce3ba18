package stream

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
)

// Where the kernel cannot say who is at the other end of a link, the acceptor puts
// a greeting in front of its first bytes on the anchor: greetingMagic and a secret.
// Each end of a link then shows that it knows the secret.
//
// The greeting is only ever at offset 0, so nothing that is said on an unproven
// link can make us add bytes to the stream or take any out. It travels with the
// program's first Write unless a link needs it sooner, since bytes that the dialer
// does not expect would turn its Close into a reset.
const (
	greetingMagic = "\x9f\xd3sdpnet anchor\x02"
	secretLen     = 16
	greetingLen   = len(greetingMagic) + secretLen
)

type secret struct {
	value [secretLen]byte // under mu
	known bool

	unsent  atomic.Bool // at the acceptor; cleared under turn
	awaited atomic.Bool // at the dialer; cleared under rmu and mu
	asked   atomic.Bool // the dialer has made the acceptor send it

	shutAt time.Time // of a CloseWrite that found it unsent; under turn
}

var (
	errNoGreeting = fmt.Errorf("the process that accepted the connection does not offer a link: %w", ErrNever)
	errUnproven   = errors.New("the other end of the link did not show that it holds this connection")
)

func (s *Stream) startSecret() {
	switch c := &s.secret; {
	case !s.config.Greeted:
	case s.config.Dialed:
		c.awaited.Store(true)
		s.guarded.Store(true)
	default:
		rand.Read(c.value[:])
		c.known = true
		c.unsent.Store(true)
	}
}

// greeting returns the greeting, if it is still to be sent and can be. The caller
// holds turn.
func (s *Stream) greeting() []byte {
	if !s.secret.unsent.Load() {
		return nil
	}
	if s.countForeignWrites(); s.out.offset > 0 || s.closed.Load() {
		s.withholdGreeting()
		return nil
	}
	return append([]byte(greetingMagic), s.secret.value[:]...)
}

func (s *Stream) withholdGreeting() {
	if s.secret.unsent.Swap(false) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.pairing.stop()
	}
}

// An acceptor that only receives may half-close before it has written a byte. No
// greeting can follow its FIN, and none may go unasked. So the FIN waits firstFINWait
// for the connection to show life, and up to lastFINWait for an attempt that is running.
const (
	firstFINWait = 50 * time.Millisecond
	lastFINWait  = 2 * time.Second
)

var errEndedUngreeted = &config.Unavailable{
	Cause:  "the server half-closed before it had written a byte or the connection was in use",
	Remedy: "half-close later",
}

// finWaitsForGreeting gives up the greeting if it reports false. The caller holds turn.
func (s *Stream) finWaitsForGreeting() bool {
	c := &s.secret
	if !c.unsent.Load() {
		return false
	}
	at, err := host.TCPOffsets(s.raw, s.config.Dialed)
	s.mu.Lock()
	defer s.mu.Unlock()
	limit := firstFINWait
	if s.pairing.cancel != nil {
		limit = max(lastFINWait, s.config.Settings.HandshakeTimeout)
	}
	alive := err == nil && !at.PeerEnded && !s.pairing.stopped
	if alive && (c.shutAt.IsZero() || time.Since(c.shutAt) < limit) {
		return true
	}
	if alive {
		s.stayed(errEndedUngreeted)
	}
	c.unsent.Store(false)
	s.pairing.stop()
	return false
}

// sendGreeted sends the greeting and the start of p. The socket's buffer is empty,
// so the greeting goes whole and in one segment, or not at all.
func (s *Stream) sendGreeted(p []byte) (int, error) {
	greeting := s.greeting()
	n, err := s.send(append(greeting, p[:min(len(p), 16<<10)]...))
	if n > 0 {
		s.secret.unsent.Store(false)
	}
	return max(n-len(greeting), 0), err
}

// greetNow sends the greeting for a program that has written nothing so far.
func (s *Stream) greetNow() {
	if !s.secret.unsent.Load() {
		return
	}
	s.turn.Lock()
	defer s.turn.Unlock()
	if greeting := s.greeting(); greeting != nil {
		s.out.owed = greeting
		s.secret.unsent.Store(false)
		s.tend()
	}
}

// takeGreeting looks at the anchor's first bytes. The caller holds rmu.
func (s *Stream) takeGreeting(wait bool) error {
	in := &s.in
	err := s.fetchAhead(greetingLen, wait)
	if err != nil && (!errors.Is(err, io.EOF) || s.readIsShut()) {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.secret
	if value, ok := bytes.CutPrefix(in.ahead, []byte(greetingMagic)); ok && len(value) == secretLen {
		c.value, c.known, in.ahead = [secretLen]byte(value), true, nil
	} else if s.pairing.stop(); err == nil {
		s.stayed(errNoGreeting)
		if w, ok := s.config.Way.(interface{ PeerIsPlain() }); ok {
			w.PeerIsPlain()
		}
	} else {
		s.pairing.untold = errEndedUngreeted
	}
	c.awaited.Store(false)
	s.updateGuard()
	return errAgain
}

// prove has each end of l show that it knows the secret.
func (s *Stream) prove(ctx context.Context, l *leg, binding []byte) error {
	send := func(n link.Note) error {
		return s.whenSent(ctx, l, func() bool { return l.carrier.SendNote(n) })
	}
	ours := link.Note{Kind: noteChallenge}
	rand.Read(ours.Data[:])
	// Whoever stops the pairing and then finds this unset knows that we will not ask.
	if s.secret.asked.Store(true); ctx.Err() != nil {
		return ctx.Err()
	}
	if err := send(ours); err != nil {
		return err
	}
	theirs, err := s.awaitNote(ctx, l, noteChallenge)
	if err != nil {
		return err
	}
	s.greetNow()
	key, err := s.awaitSecret(ctx, l)
	if err != nil {
		return err
	}
	if err := send(link.Note{Kind: noteProof, Data: proofOf(key, s.config.Dialed, theirs.Data, binding)}); err != nil {
		return err
	}
	answer, err := s.awaitNote(ctx, l, noteProof)
	if want := proofOf(key, !s.config.Dialed, ours.Data, binding); err == nil && !hmac.Equal(answer.Data[:], want[:]) {
		return errUnproven
	}
	return err
}

func proofOf(key [secretLen]byte, byDialer bool, nonce [32]byte, binding []byte) [32]byte {
	role := []byte("acceptor")
	if byDialer {
		role = []byte("dialer\x00\x00")
	}
	mac := hmac.New(sha256.New, key[:])
	mac.Write(slices.Concat(role, nonce[:], binding))
	return [32]byte(mac.Sum(nil))
}

func (s *Stream) awaitNote(ctx context.Context, l *leg, kind uint8) (link.Note, error) {
	l.probe(true)
	defer l.probe(false)
	for {
		select {
		case n := <-l.proofs:
			if n.Kind != kind {
				return n, errUnproven
			}
			return n, nil
		case <-l.changed:
			if l.carrier.State().Gone {
				return link.Note{}, errCutOff
			}
		case <-ctx.Done():
			return link.Note{}, errUnproven
		}
	}
}

func (s *Stream) awaitSecret(ctx context.Context, l *leg) (key [secretLen]byte, err error) {
	err = s.whenSent(ctx, l, func() bool {
		if s.secret.awaited.Load() {
			s.catchUp()
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		key = s.secret.value
		return s.secret.known
	})
	return key, err
}

var errReadShutUngreeted = &config.Unavailable{Cause: "the client called CloseRead before the server's first byte"}

// forgoGreeting comes before a CloseRead. Once both directions are shut down, a
// greeting would draw a reset from our kernel, which would drop our unsent bytes.
func (s *Stream) forgoGreeting() {
	c := &s.secret
	if !c.awaited.Load() {
		return
	}
	s.mu.Lock()
	if !s.pairing.stopped {
		s.pairing.stop()
		s.stayed(errReadShutUngreeted)
	}
	s.mu.Unlock()
	for start := time.Now(); c.asked.Load() && c.awaited.Load() && time.Since(start) < ackWait; time.Sleep(firstKnock) {
		s.catchUp()
	}
}

// awaitAskedGreeting keeps a greeting that we have asked for from arriving at a
// closed socket. The caller holds rmu.
func (s *Stream) awaitAskedGreeting() {
	for start := time.Now(); s.secret.asked.Load() && s.secret.awaited.Load() && time.Since(start) < ackWait; {
		if !errors.Is(s.takeGreeting(false), errWouldBlock) {
			return
		}
		time.Sleep(firstKnock)
	}
}
