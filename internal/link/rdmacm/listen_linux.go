package rdmacm

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// The most that the kernel queues for a listener.
	listenBacklog = 1024

	// An adapter is announced before its device files and addresses are ready. So
	// a listener that fails tries again after pauses that double between these two.
	firstRelisten = 50 * time.Millisecond
	lastRelisten  = 4 * time.Second
)

// ListenOptions are the arguments of [Listen].
type ListenOptions struct {
	// Config gives the log, the traffic class and whether to avoid iWARP.
	Config *config.Config

	// V6Only keeps the wildcard "::" from serving IPv4 too.
	V6Only bool

	// AwaitAdapter makes Listen succeed although no adapter has the address yet.
	// [Listener.Err] then says so until one has.
	AwaitAdapter bool

	// Handle gets each request, on the goroutine of the event channel. It must not block.
	Handle func(*Request)
}

// Listener serves an RDMA port. It listens again by itself when its adapter
// comes back or its address moves to another.
type Listener struct {
	scope   Scope
	options ListenOptions
	failure atomic.Pointer[error]
	opened  atomic.Pointer[time.Time] // its newest endpoint
	pending atomic.Bool               // a goroutine is on its way to refresh

	mu        sync.Mutex
	addr      netip.AddrPort
	endpoints map[netip.Addr]*Endpoint
	retry     *time.Timer
	closed    bool
}

// Listen serves addr, whose zone must be an interface's index. A wildcard serves
// every adapter, also those that come later. The kernel takes a loopback address
// for a wildcard.
func Listen(addr netip.AddrPort, options ListenOptions) (*Listener, error) {
	l := &Listener{scope: CurrentScope(), options: options, addr: addr, endpoints: map[netip.Addr]*Endpoint{}}
	l.opened.Store(new(time.Now()))
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.refresh(0)
	if err != nil && (!options.AwaitAdapter || !lacksAdapter(err)) {
		l.stop()
		return nil, err
	}
	return l, nil
}

func lacksAdapter(err error) bool {
	return errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.ENOENT)
}

// Addr is the listener's address, with the port that it was given if it asked for none.
func (l *Listener) Addr() netip.AddrPort {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addr
}

// Err returns why the listener is serving no adapter at present, or nil.
func (l *Listener) Err() error { return *l.failure.Load() }

// Since returns the time from which the listener has had every request for its port. It
// means nothing while Err is set.
func (l *Listener) Since() time.Time { return *l.opened.Load() }

// Close frees the port. Requests that were handed out stay valid.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stop()
	return nil
}

func (l *Listener) stop() {
	l.closed = true
	if l.retry != nil {
		l.retry.Stop()
	}
	unsubscribe(l)
	l.keepOnly(nil)
}

// changed has the listener look at the host again. It does not block.
func (l *Listener) changed() {
	if !l.pending.Swap(true) {
		go l.relisten(firstRelisten)
	}
}

func (l *Listener) relisten(pause time.Duration) {
	l.mu.Lock()
	l.pending.Store(false)
	if l.closed {
		l.mu.Unlock()
		return
	}
	before := l.Err()
	err, addr := l.refresh(pause), l.addr
	l.mu.Unlock()
	if log := l.options.Config.Log; log != nil && fmt.Sprint(err) != fmt.Sprint(before) {
		log.Debug("sdpnet: a listener's RDMA adapters have changed", "address", addr, "serving", err == nil, "reason", err)
	}
}

// refresh listens wherever it should and does not yet. After a change, pause is
// how soon to look again. The caller holds mu.
func (l *Listener) refresh(pause time.Duration) error {
	// Subscribing comes first, so that no change can fall between the two.
	heard := !l.options.AwaitAdapter || !verbs.Built || subscribe(l, false)
	complete, err := l.listen()
	if errors.Is(err, ErrCredentials) {
		complete = true // no change will help
	}
	if !complete && verbs.Built {
		heard = subscribe(l, !errors.Is(err, errNoDevice))
	}
	l.failure.Store(&err)
	if l.retry != nil {
		l.retry.Stop()
	}
	if !heard || errors.Is(err, syscall.EADDRINUSE) {
		pause = min(max(pause, firstRelisten), lastRelisten) // nothing will say when
	}
	if !complete && pause > 0 && pause <= lastRelisten {
		l.retry = time.AfterFunc(pause, func() {
			lastSurvey.Store(nil)
			manager.verdict.Store(nil)
			l.relisten(2 * pause)
		})
	}
	return err
}

// listen reports whether one endpoint covers the whole address. If not, what is
// served depends on the host's adapters and addresses.
func (l *Listener) listen() (complete bool, err error) {
	if err := Check(); err != nil {
		l.keepOnly(nil)
		return false, err
	}
	bound, adapters := l.addr.Addr(), surveyAdapters()
	if !bound.IsUnspecified() || !adapters.hasIWARP {
		err = l.listenAt([]netip.Addr{bound})
		return err == nil, err
	}
	// The kernel would put a wildcard on the iWARP devices too, and fail it as a
	// whole if one of them refused, as siw does for a port that TCP has.
	addrs := slices.Clone(adapters.addrs)
	if !avoidsIWARP(l.options.Config) {
		addrs = append(addrs, adapters.iwarpAddrs...)
	}
	return false, l.listenAt(slices.DeleteFunc(addrs, func(a netip.Addr) bool {
		return a.Is4() != bound.Is4() && (bound.Is4() || l.options.V6Only)
	}))
}

// listenAt fails only if it can serve none of the addresses.
func (l *Listener) listenAt(addrs []netip.Addr) (err error) {
	l.keepOnly(addrs)
	for _, a := range addrs {
		if l.endpoints[a] == nil {
			err = cmp.Or(err, l.open(a))
		}
	}
	switch {
	case len(l.endpoints) > 0:
		return nil
	case err == nil:
		return errIWARP
	}
	return err
}

// keepOnly closes the endpoints that have ended, or are not at one of addrs.
func (l *Listener) keepOnly(addrs []netip.Addr) {
	for a, e := range l.endpoints {
		if e.ended() || !slices.Contains(addrs, a) {
			e.Close()
			delete(l.endpoints, a)
		}
	}
}

func (l *Listener) open(a netip.Addr) error {
	e, err := newEndpoint(l.options.Config, l)
	if err != nil {
		return err
	}
	if err = e.listen(netip.AddrPortFrom(a, l.addr.Port()), l.options.V6Only); err != nil {
		e.Close()
		return err
	}
	l.endpoints[a] = e
	l.opened.Store(new(time.Now()))
	l.addr = netip.AddrPortFrom(l.addr.Addr(), e.Local().Port())
	return nil
}

func (e *Endpoint) listen(addr netip.AddrPort, v6only bool) error {
	if addr.Addr().Is6() {
		if err := e.id.SetV6Only(v6only || !addr.Addr().IsUnspecified()); err != nil {
			return Explain("rdma_set_option", err)
		}
	}
	if err := e.bind(addr); err != nil {
		return err
	}
	switch err := e.id.Listen(listenBacklog); {
	case errors.Is(err, syscall.EADDRINUSE):
		return portTaken(addr)
	case err != nil:
		return Explain("rdma_listen", err)
	}
	return nil
}
