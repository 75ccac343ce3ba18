package anchor

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// A dialer asks a listener on another host whether it is ours by an RDMA connection
// request that holds question. One that takes anchored connections rejects it with
// answer. Others of ours reject it as malformed, with refusal.
const (
	question = "sdpq\x02"
	answer   = "sdpa"
	refusal  = "sdpn"
)

const (
	// An answer is renewed in the background once it is renewAfter old. After
	// believeFor, the listener is as good as new.
	renewAfter = 5 * time.Second
	believeFor = time.Minute
)

var (
	errRDMAPublic = &config.Unavailable{
		Cause:  "RDMA is tried only toward on-link and private addresses",
		Remedy: `set Options.RDMAAnyAddress, or dial "rdma"`,
	}
	errNotOurs = &config.Unavailable{Cause: "what serves that RDMA port is not sdpnet", Err: unix.ECONNREFUSED}
)

func (p *Plan) prepareRDMA(ctx context.Context, socket syscall.RawConn) error {
	to := p.remote.Addr()
	if to.IsLoopback() {
		return rdmacm.ErrLoopback
	}
	if err := rdmacm.Check(); err != nil {
		return err
	}
	route, _ := host.NamespaceOf(socket).RouteTo(to) // without it, only private addresses count
	switch {
	case !p.cfg.AnyAddress && !route.OnLink && !to.IsPrivate():
		return errRDMAPublic
	case host.Steered(socket):
		return config.ErrSteered
	case p.unanchored != nil:
		return errUnanchored
	}
	deadline, _ := ctx.Deadline()
	err := listeners.confirm(ctx, route.Source, p.remote, p.cfg.Patience(deadline))
	if errors.Is(err, errUnanchored) {
		return p.suspect(unanchored{addr: p.remote}, socket)
	} else if err != nil {
		return err
	}
	if err := p.mark(socket, markRDMA); err != nil {
		return err
	}
	p.start = func(a stream.Anchor) (*stream.Stream, error) {
		way := &rdmaDialer{newRDMAEnds(a, p.cfg)}
		return newStream(a, Config{Settings: p.cfg, Dialed: true, Greeted: true, Way: way}), nil
	}
	return nil
}

// listeners is what this process knows of listeners on other hosts.
var listeners listenerTable

type listenerTable struct {
	misses missCache

	mu       sync.Mutex
	answered map[netip.AddrPort]time.Time
	asking   map[netip.AddrPort]*asking
}

type asking struct {
	done chan struct{} // closed once err is set
	err  error
}

// confirm returns nil if the listener at remote is ours. It waits only if that is
// not known either way.
func (t *listenerTable) confirm(ctx context.Context, source netip.Addr, remote netip.AddrPort, patience time.Duration) error {
	now := time.Now()
	t.mu.Lock()
	age := now.Sub(t.answered[remote])
	if age >= believeFor {
		if err := t.misses.recall(remote, patience, now); err != nil {
			t.mu.Unlock()
			return err
		}
	}
	a := t.asking[remote]
	if a == nil && age >= renewAfter {
		if t.asking == nil {
			t.asking = map[netip.AddrPort]*asking{}
		}
		a = &asking{done: make(chan struct{})}
		t.asking[remote] = a
		go t.ask(a, source, remote, patience)
	}
	t.mu.Unlock()
	if age < believeFor {
		return nil
	}
	timeout := time.NewTimer(patience)
	defer timeout.Stop()
	select {
	case <-a.done:
		return a.err
	case <-timeout.C:
		t.misses.record(remote, rdmacm.ErrNoAnswer, patience, time.Now())
		return rdmacm.ErrNoAnswer
	case <-ctx.Done():
		return ctx.Err()
	}
}

// ask goes on for longer than a dial waits, so that a slow answer serves the next.
func (t *listenerTable) ask(a *asking, source netip.Addr, remote netip.AddrPort, patience time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	reply, err := rdmacm.Ask(ctx, spareEnd(source, remote.Addr()), host.IndexZone(remote), []byte(question))
	switch {
	case ctx.Err() != nil && err != nil:
		err = rdmacm.ErrNoAnswer
	case err != nil, bytes.HasPrefix(reply, []byte(answer)):
	case bytes.HasPrefix(reply, append([]byte(refusal), byte(config.RefusedMalformed))):
		err = errUnanchored
	case bytes.HasPrefix(reply, []byte(refusal)) && len(reply) > len(refusal):
		err = config.Refusal(reply[len(refusal)])
	default:
		err = errNotOurs
	}
	t.misses.record(remote, err, patience, time.Now())
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.asking, remote)
	if t.answered == nil || len(t.answered) >= maxListeners {
		t.answered = map[netip.AddrPort]time.Time{}
	}
	if a.err = err; err == nil {
		t.answered[remote] = time.Now()
	} else if !errors.Is(err, rdmacm.ErrNoAnswer) {
		delete(t.answered, remote)
	}
	close(a.done)
}

func (t *listenerTable) forget(remote netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.answered, remote)
}
