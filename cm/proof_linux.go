package cm

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/sdp"
)

// The kinds of note in a proof. The dialer sends any hints first. Each end then sends a
// challenge, and answers the other's. What follows on the link is the stream's.
const (
	noteChallenge = 1 + iota // Data is a nonce. The dialer's also asks for the greeting
	noteProof                // Data answers the nonce
	noteHint                 // Data has two addresses of the dialer's adapters
)

const (
	maxHints = 2

	// probeEvery is how often a link to another host is tested before it is attached.
	probeEvery = 400 * time.Millisecond
)

var (
	errUnprovenLink  = errors.New("the other end of the link did not show that it holds this connection")
	errNoProofInTime = errors.New("the other end of the link did not show in time that it holds this connection")
	errCutOff        = errors.New("the link ended before it was used")
	errNotAsked      = errors.New("the client has had no moment to ask for the server's greeting")
)

// A proof has each end of a link show that it knows the greeting's secret.
type proof struct {
	leg     *sdp.Leg
	binding []byte
	changed chan struct{}
	nonce   [32]byte

	ourHints, theirHints [][32]byte
}

func newProof(leg *sdp.Leg, m meeting) *proof {
	p := &proof{leg: leg, binding: m.binding, ourHints: m.hints, changed: make(chan struct{}, 1)}
	rand.Read(p.nonce[:])
	leg.OnChange(func() {
		select {
		case p.changed <- struct{}{}:
		default:
		}
	})
	return p
}

func (p *proof) challenge() bool {
	return p.leg.SendNote(link.Note{Kind: noteChallenge, Data: p.nonce})
}

func (g *greeted) prove(ctx context.Context, p *proof) error {
	for _, hint := range p.ourHints {
		if err := p.send(ctx, link.Note{Kind: noteHint, Data: hint}); err != nil {
			return err
		}
	}
	if err := p.askForGreeting(ctx, g); err != nil {
		return err
	}
	theirs, err := p.receive(ctx, noteChallenge)
	if err != nil {
		return err
	}
	return p.answer(ctx, g.knownSecret(), true, theirs)
}

// askForGreeting sends the dialer's challenge, and returns once no greeting is pending.
// If one is, the program's next Write has to send it.
func (p *proof) askForGreeting(ctx context.Context, g *greeted) error {
	waiting, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	r := &request{send: p.challenge, sent: make(chan bool, 1)}
	if !g.await(0) {
		g.request.Store(r)
		for pause := firstKnock; len(r.sent) == 0 && !g.await(0) && !p.leg.Ended() && sleep(waiting, pause) == nil; {
			pause = min(2*pause, drainWait)
		}
		if g.request.Swap(nil) == nil {
			if !<-r.sent {
				return errNotAsked
			}
			for !g.await(0) && sleep(ctx, drainWait) == nil {
			}
			return nil
		}
		if g.pending.Load() {
			return errNotAsked
		}
	}
	return p.send(ctx, link.Note{Kind: noteChallenge, Data: p.nonce})
}

func (g *greeter) prove(ctx context.Context, p *proof) error {
	if err := p.send(ctx, link.Note{Kind: noteChallenge, Data: p.nonce}); err != nil {
		return err
	}
	theirs, err := p.receive(ctx, noteChallenge)
	if err != nil {
		return err
	}
	g.greetNow()
	return p.answer(ctx, g.knownSecret(), false, theirs)
}

// answer answers the peer's nonce, and checks its answer to ours.
func (p *proof) answer(ctx context.Context, secret []byte, dialed bool, theirs [32]byte) error {
	if secret == nil {
		return errCutOff
	}
	if err := p.send(ctx, link.Note{Kind: noteProof, Data: answerTo(theirs, secret, dialed, p.binding)}); err != nil {
		return err
	}
	got, err := p.receive(ctx, noteProof)
	if want := answerTo(p.nonce, secret, !dialed, p.binding); err == nil && !hmac.Equal(got[:], want[:]) {
		return errUnprovenLink
	}
	return err
}

func answerTo(nonce [32]byte, secret []byte, byDialer bool, binding []byte) [32]byte {
	role := []byte("acceptor")
	if byDialer {
		role = []byte("dialer\x00\x00")
	}
	mac := hmac.New(sha256.New, secret)
	mac.Write(slices.Concat(role, nonce[:], binding))
	return [32]byte(mac.Sum(nil))
}

func (p *proof) send(ctx context.Context, n link.Note) error {
	for pause := firstKnock; !p.leg.SendNote(n); pause = min(2*pause, probeEvery) {
		if p.leg.Ended() {
			return errCutOff
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
	return nil
}

// receive returns the data of the next note but for hints, which must be of that kind.
func (p *proof) receive(ctx context.Context, kind uint8) (data [32]byte, err error) {
	for {
		ended := p.leg.Ended()
		n, ok := p.leg.NextNote()
		switch {
		case ok && n.Kind == kind:
			return n.Data, nil
		case ok && n.Kind == noteHint && len(p.theirHints) < maxHints:
			p.theirHints = append(p.theirHints, n.Data)
			continue
		case ok:
			return data, errUnprovenLink
		case ended:
			return data, errCutOff
		}
		select {
		case <-p.changed:
		case <-ctx.Done():
			return data, errNoProofInTime
		}
	}
}
