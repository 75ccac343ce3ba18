package cm

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// A dialer speaks to a listener on another host by RDMA connection requests, which that
// rejects with its reply.
const (
	// question asks whether the listener is ours, and says that marks from our address are.
	// One that takes anchored connections replies with answer and its version.
	question, answer = "sdpq\x03", "sdpa"

	// Others of ours reject it as malformed, with refusal.
	refusal = "sdpn"
)

const (
	// An answer is renewed in the background once it is renewAfter old. After believeFor,
	// the listener is as good as new.
	renewAfter = 5 * time.Second
	believeFor = time.Minute

	// A host that kept a dial waiting is asked again in the background after firstSilence,
	// and after twice as long each further time.
	firstSilence = 5 * time.Second
	lastSilence  = 5 * time.Minute

	// A refusal is quick, and the listener may be about to start. So one is believed only
	// after this many in a second, and only for that second.
	refusalsPerSecond = 16
)

var errNotOurs = &config.Unavailable{Cause: "what serves that RDMA port is not sdpnet", Err: unix.ECONNREFUSED}

// questions is what this process knows of listeners on other hosts.
var questions = questionTable{ask: askListener}

type questionTable struct {
	ask func(ctx context.Context, source netip.Addr, remote netip.AddrPort) error

	answered cache[netip.AddrPort, time.Time]
	refused  cache[netip.AddrPort, refusals]
	silent   cache[netip.Addr, silence]

	mu     sync.Mutex
	asking map[netip.AddrPort]*asking
}

type asking struct {
	done chan struct{} // closed once err is set
	err  error
}

type refusals struct {
	why   error
	since time.Time
	count int
}

type silence struct {
	pause    time.Duration
	askAt    time.Time
	patience time.Duration // of the dial that was kept waiting
}

// speaksFor keeps one dial with a short deadline from sending all the others to TCP.
func (s silence) speaksFor(patience time.Duration) bool {
	return s.pause > 0 && patience <= 2*s.patience
}

// confirm returns nil if the listener at remote is ours. It waits only if that is not known
// either way.
func (t *questionTable) confirm(ctx context.Context, source netip.Addr, remote netip.AddrPort, patience time.Duration) error {
	if at := t.answered.get(remote); !at.IsZero() {
		if time.Since(at) >= renewAfter {
			t.start(source, remote, patience)
		}
		return nil
	}
	if s := t.silent.get(remote.Addr()); s.speaksFor(patience) {
		if time.Now().After(s.askAt) {
			t.noteSilence(remote.Addr(), patience)
			t.start(source, remote, patience)
		}
		return remembered(rdmacm.ErrNoAnswer)
	}
	if r := t.refused.get(remote); r.count >= refusalsPerSecond && time.Since(r.since) < time.Second {
		return remembered(r.why)
	}
	a, timeout := t.start(source, remote, patience), time.NewTimer(patience)
	defer timeout.Stop()
	select {
	case <-a.done:
		return a.err
	case <-timeout.C:
		t.noteSilence(remote.Addr(), patience)
		return rdmacm.ErrNoAnswer
	case <-ctx.Done():
		return ctx.Err()
	}
}

func remembered(err error) error {
	if why, ok := errors.AsType[*config.Unavailable](err); ok {
		return &config.Unavailable{Cause: why.Cause + " (remembered)", Remedy: why.Remedy, Err: why.Err}
	}
	return err
}

func (t *questionTable) noteSilence(peer netip.Addr, patience time.Duration) {
	t.silent.update(peer, 12*lastSilence, func(s silence) silence {
		if !s.speaksFor(patience) {
			s = silence{patience: patience}
		}
		if now := time.Now(); now.After(s.askAt) { // dials that waited together count once
			s.pause = min(max(2*s.pause, firstSilence), lastSilence)
			s.askAt = now.Add(s.pause)
		}
		return s
	})
}

// start asks, unless a question is on its way. That goes on for longer than a dial waits,
// so that a slow answer serves the next.
func (t *questionTable) start(source netip.Addr, remote netip.AddrPort, patience time.Duration) *asking {
	t.mu.Lock()
	defer t.mu.Unlock()
	if a := t.asking[remote]; a != nil {
		return a
	}
	if t.asking == nil {
		t.asking = map[netip.AddrPort]*asking{}
	}
	a := &asking{done: make(chan struct{})}
	t.asking[remote] = a
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
		defer cancel()
		a.err = t.ask(ctx, source, remote)
		t.record(remote, a.err)
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.asking, remote)
		close(a.done)
	}()
	return a
}

// record notes the listener's reply. Failures of our own are not the peer's.
func (t *questionTable) record(remote netip.AddrPort, err error) {
	switch {
	case err == nil:
		t.answered.put(remote, time.Now(), believeFor)
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, errDirectOnly):
		t.answered.forget(remote)
		t.refused.update(remote, time.Second, func(r refusals) refusals {
			if time.Since(r.since) >= time.Second {
				r = refusals{since: time.Now()}
			}
			return refusals{err, r.since, r.count + 1}
		})
	default:
		return
	}
	t.silent.forget(remote.Addr())
}

func askListener(ctx context.Context, source netip.Addr, remote netip.AddrPort) error {
	reply, err := rdmacm.Ask(ctx, spareEnd(source, remote.Addr()), host.IndexZone(remote), []byte(question))
	switch {
	case ctx.Err() != nil && err != nil:
		return rdmacm.ErrNoAnswer
	case err != nil, bytes.HasPrefix(reply, []byte(answer+question[len(answer):])):
		return err
	case bytes.HasPrefix(reply, []byte(answer)):
		return config.RefusedVersion
	case bytes.HasPrefix(reply, append([]byte(refusal), byte(config.RefusedMalformed))):
		return errDirectOnly
	case bytes.HasPrefix(reply, []byte(refusal)) && len(reply) > len(refusal):
		return config.Refusal(reply[len(refusal)])
	}
	return errNotOurs
}
