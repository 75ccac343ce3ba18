package cm

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// How soon a listener tries again for a name or a port that is taken, or for which
// resources are short, at first and at most.
const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// Listener holds the names and the RDMA port by which dialers find a listening socket,
// and tells which of its connections are ours.
type Listener struct {
	ListenConfig
	bound  host.Bound
	ns     host.Namespace
	record status.ListenerRecord
	guests guests
	askers askers

	// misses is why a connection that bears no mark is plain.
	misses atomic.Pointer[config.Misses]

	accepting atomic.Bool // the program has called Accept; set under mu

	mu        sync.Mutex
	sign      io.Closer     // for anchored dials over shared memory
	shm       io.Closer     // for direct ones
	rdma      *rdmaListener // for both
	why       config.Misses // for those that are nil
	retry     *time.Timer
	suspended bool
	closed    bool
}

// Listen starts what it can for a listening socket, and keeps trying for the rest. It
// fails if there can be no fast path, or if there is none now and NoTCP is set, and then
// says why not.
func Listen(lc ListenConfig) (*Listener, *config.Misses) {
	cfg := lc.Settings
	bound, err := host.BoundOf(lc.Socket)
	if err != nil {
		err = &config.Unavailable{Cause: "the listening socket cannot be examined", Err: err}
	} else if cfg.Fallback {
		err = excludedPort(cfg, bound.Addr.Port())
	}
	if err != nil {
		cfg.Log.Debug("sdpnet: listening on TCP only", "address", lc.Addr, "reason", err)
		return nil, new(config.Missed(err))
	}
	l := &Listener{ListenConfig: lc, bound: bound, ns: host.NamespaceOf(lc.Socket), guests: guests{anchored: true}}
	l.askers.init(l.ns, bound.Addr)
	l.mu.Lock()
	l.start(firstRetry)
	l.mu.Unlock()
	serving, why := l.Serving()
	if serving == 0 && lc.NoTCP {
		l.Close()
		return nil, why
	}
	for _, t := range config.FastOrder {
		if why[t] != nil && cfg.Allowed.Has(t) {
			cfg.Log.Debug("sdpnet: not serving a transport", "address", lc.Addr, "reason", t.String()+": "+why[t].Error())
		}
	}
	l.record.Describe = l.describe
	l.record.Add()
	cfg.Log.Debug("sdpnet: listening", "address", lc.Addr, "transports", l.describe().Transports)
	return l, nil
}

// start starts what is not running. The caller holds mu.
func (l *Listener) start(pause time.Duration) {
	again, forPlain := false, config.Missed(config.ErrPlainPeer)
	for _, t := range config.FastOrder {
		l.why[t] = l.startPath(t)
		again = again || isShortage(l.why[t]) || errors.Is(l.why[t], unix.EADDRINUSE)
		if err := l.whyNot(t); err != nil {
			forPlain[t] = err
		}
	}
	l.misses.Store(&forPlain)
	forgetSightings(l.bound.Addr.Port())
	if again {
		l.retry = time.AfterFunc(pause, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			if !l.closed && !l.suspended {
				l.start(min(2*pause, lastRetry))
			}
		})
	}
}

func (l *Listener) startPath(t config.Transport) (err error) {
	cfg := l.Settings
	switch {
	case cfg.Excluded(t) != nil:
		return cfg.Excluded(t)
	case host.Steered(l.Socket):
		return config.ErrSteered
	case t == config.RDMA && l.rdma == nil:
		l.rdma, err = listenRDMA(l.bound, cfg, l.Queue, &l.askers)
		return err
	case t == config.RDMA:
		return nil
	}
	// The sign comes first and goes last, or a dialer would think that we serve no TCP.
	for i := 0; i < signs && cfg.Fallback && l.sign == nil; i++ {
		l.sign, err = l.ns.PutUpName(signName(l.bound.Inode, i))
	}
	if l.Queue != nil && l.shm == nil && (err == nil || errors.Is(err, unix.EADDRINUSE)) {
		var direct error
		l.shm, direct = listenSHM(l.ns, l.bound, cfg, l.Queue)
		err = cmp.Or(direct, err)
	}
	if errors.Is(err, host.ErrOtherNamespace) {
		return errForeignSocket // a rendezvous here would let in processes that TCP keeps out
	}
	if err != nil && !errors.Is(err, unix.EADDRINUSE) {
		// In a sandbox that has no diagnostics, whatever else it lacks is beside the point.
		if _, lookup := l.ns.FindListener(l.bound.Addr.Addr(), l.bound.Addr); lookup != nil && !errors.Is(lookup, unix.ENOENT) {
			return explainLookup(lookup)
		}
	}
	return shm.Explain(err)
}

var (
	errSuspended     = &config.Unavailable{Cause: "the listener has handed its socket on, and is not accepting"}
	errForeignSocket = &config.Unavailable{
		Cause:  "the listening socket belongs to another network namespace",
		Remedy: "run the server in that namespace",
	}
)

// Serving returns the fast paths that dialers can find, and why the others are not.
func (l *Listener) Serving() (serving config.TransportSet, why *config.Misses) {
	l.mu.Lock()
	defer l.mu.Unlock()
	why = new(config.Misses)
	for _, t := range config.FastOrder {
		why[t] = l.whyNot(t)
		if why[t] == nil {
			serving |= 1 << t
		}
	}
	return serving, why
}

// whyNot returns why dialers cannot find a path, or nil. The caller holds mu.
func (l *Listener) whyNot(t config.Transport) error {
	switch {
	case t == config.RDMA && l.rdma != nil:
		return l.rdma.port.Err()
	case t == config.SHM && (l.sign != nil || l.shm != nil):
		return nil
	case l.why[t] == nil:
		return errSuspended
	}
	return l.why[t]
}

func (l *Listener) describe() status.Listener {
	d := status.Listener{Addr: l.Addr.String(), PassedOver: map[string]status.Reason{}}
	serving, why := l.Serving()
	for _, t := range config.FastOrder {
		if serving.Has(t) {
			d.Transports = append(d.Transports, t.String())
		} else if u, ok := errors.AsType[*config.Unavailable](why[t]); ok {
			d.PassedOver[t.String()] = status.Reason{Cause: (&config.Unavailable{Cause: u.Cause, Err: u.Err}).Error(), Remedy: u.Remedy}
		} else {
			d.PassedOver[t.String()] = status.Reason{Cause: fmt.Sprint(why[t])}
		}
	}
	if !l.NoTCP {
		d.Transports = append(d.Transports, config.TCP.String())
	}
	if l.Queue != nil {
		d.Queued = l.Queue.Len()
	}
	return d
}

// Share comes before the program gets a copy of the socket. If this process has never
// accepted, it leaves the names and the port to another until it does.
func (l *Listener) Share() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Queue != nil {
		l.Queue.share()
	}
	if l.Settings.Fallback && !l.accepting.Load() {
		l.suspended = true
		l.stop()
	}
}

// Accepting comes before each wait for a connection.
func (l *Listener) Accepting() {
	if l.accepting.Load() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accepting.Store(true)
	if l.suspended && !l.closed {
		l.suspended = false
		l.start(firstRetry)
	}
}

// Close gives up the names and the port. It leaves the socket, the queue and the streams alone.
func (l *Listener) Close() {
	l.mu.Lock()
	l.closed = true
	l.stop()
	l.mu.Unlock()
	l.guests.close()
	l.record.Remove()
	questions.answered.forget(l.bound.Addr) // this process may have dialed it
}

func (l *Listener) stop() {
	if l.retry != nil {
		l.retry.Stop()
	}
	if l.rdma != nil {
		l.rdma.close()
	}
	for _, c := range [...]io.Closer{l.shm, l.sign} {
		if c != nil {
			c.Close()
		}
	}
	l.sign, l.shm, l.rdma = nil, nil, nil
	forgetSightings(l.bound.Addr.Port())
}

var noMisses config.Misses

// Accepted returns the stream of a connection that has just been accepted, which then owns
// c. If the connection is to stay plain, it returns nil. It also says why each faster
// transport is not used. With neither, the connection was a visit, which the caller must
// close and not hand out.
func (l *Listener) Accepted(c stream.Anchor) (*stream.Stream, *config.Misses) {
	a, cfg, misses := newAnchor(c, l.Settings), l.Settings, l.misses.Load()
	from := a.remote.Addr()
	hops := host.ArrivalHops(a.socket, from)
	if hops == host.VisitHops {
		if peer, err := l.ns.FindConnected(a.remote, a.local); err == nil && peer.MayBeVisit {
			return nil, nil
		}
	}
	if excluded := cfg.ExcludedPeer(from); excluded != nil {
		return nil, new(config.Missed(excluded))
	}
	switch {
	case markLocal.isIn(hops) && cfg.Allowed.Has(config.SHM):
		place := localPlace{l.ns, a.local, a.remote}
		p := newSHMAcceptor(a, place, localID(a.remote, a.local), &l.guests)
		p.check = place.check
		return p.open(), &noMisses
	case markDirectory.isIn(hops) && cfg.Allowed.Has(config.SHM) && cfg.Rendezvous != "":
		if p := newDirectoryAcceptor(a, directory(cfg.Rendezvous), &l.guests); p != nil {
			return p.open(), &noMisses
		}
	case markRDMA.isIn(hops) && cfg.Allowed.Has(config.RDMA) && !from.IsLoopback() && rdmacm.Check() == nil:
		if l.askers.mayHaveAsked(from) {
			return newRDMAAcceptor(a, &l.askers).open(), &config.Misses{config.SHM: misses[config.SHM]}
		}
	}
	return nil, misses
}
