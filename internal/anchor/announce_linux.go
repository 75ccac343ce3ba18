package anchor

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// How soon a listener tries again for a name or a port that is taken, or for which
// resources are short, at first and at most.
const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// Announcer holds the names and the RDMA port by which dialers find a listening
// socket, and tells which of its connections are ours.
type Announcer struct {
	cfg    *config.Config
	socket syscall.RawConn
	bound  host.Bound
	ns     host.Namespace
	direct func(*Announcer, config.Transport) (io.Closer, error)

	// misses is why a connection that bears no mark is plain.
	misses atomic.Pointer[config.Misses]

	mu        sync.Mutex
	name      io.Closer // for anchored dials over shared memory
	paths     [config.Transports]io.Closer
	why       config.Misses // for the paths that are nil
	retry     *time.Timer
	suspended bool
	closed    bool
}

// Announce starts what it can for a listening socket, and keeps trying for the
// rest. direct, unless it is nil, starts to serve direct dials on a transport. For
// RDMA it must pass each request to Answer first.
func Announce(socket syscall.RawConn, cfg *config.Config, direct func(*Announcer, config.Transport) (io.Closer, error)) (*Announcer, error) {
	bound, err := host.BoundOf(socket)
	if err != nil {
		return nil, &config.Unavailable{Cause: "the listening socket cannot be examined", Err: err}
	}
	a := &Announcer{cfg: cfg, socket: socket, bound: bound, ns: host.NamespaceOf(socket), direct: direct}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.start(firstRetry)
	return a, nil
}

// Bound is where the socket listens.
func (a *Announcer) Bound() host.Bound { return a.bound }

// start starts what is not running. The caller holds mu.
func (a *Announcer) start(pause time.Duration) {
	again, forPlain := false, config.Missed(config.ErrPlainPeer)
	for _, t := range config.FastOrder {
		a.why[t] = a.startPath(t)
		again = again || transient(a.why[t])
		if err := a.whyNot(t); err != nil {
			forPlain[t] = err
		}
	}
	a.misses.Store(&forPlain)
	sightings.forget(a.bound.Addr.Port())
	if again {
		a.retry = time.AfterFunc(pause, func() {
			a.mu.Lock()
			defer a.mu.Unlock()
			if !a.closed && !a.suspended {
				a.start(min(2*pause, lastRetry))
			}
		})
	}
}

func (a *Announcer) startPath(t config.Transport) (err error) {
	if err := a.cfg.Excluded(t); err != nil {
		return err
	}
	if host.Steered(a.socket) {
		return config.ErrSteered
	}
	// This name comes first and goes last, or a dialer would take us for protocol 1.
	var nameErr error
	if t == config.SHM && a.cfg.Fallback && a.name == nil {
		a.name, nameErr = takeListenerName(a.ns, a.bound.Inode)
	}
	switch {
	case a.paths[t] != nil:
	case nameErr != nil && !errors.Is(nameErr, syscall.EADDRINUSE):
	case a.direct != nil:
		a.paths[t], err = a.direct(a, t)
	case t == config.RDMA:
		a.paths[t], err = a.listenRDMA()
	}
	if err != nil {
		a.paths[t] = nil
		return err
	}
	return nameErr
}

func transient(err error) bool {
	for _, errno := range [...]syscall.Errno{syscall.EADDRINUSE, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS} {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}

// Serving returns the fast paths that dialers can find, and why the others are not.
func (a *Announcer) Serving() (serving config.TransportSet, why *config.Misses) {
	a.mu.Lock()
	defer a.mu.Unlock()
	why = new(config.Misses)
	for _, t := range config.FastOrder {
		if why[t] = a.whyNot(t); why[t] == nil {
			serving |= 1 << t
		}
	}
	return serving, why
}

var errSuspended = &config.Unavailable{Cause: "the listener has handed its socket on, and is not accepting"}

// whyNot returns why dialers cannot find a path, or nil. The caller holds mu.
func (a *Announcer) whyNot(t config.Transport) error {
	port, awaitsAdapter := a.paths[t].(interface{ Err() error })
	switch {
	case awaitsAdapter:
		return port.Err()
	case a.paths[t] != nil || t == config.SHM && a.name != nil:
		return nil
	case a.why[t] == nil:
		return errSuspended
	}
	return a.why[t]
}

// Suspend gives up the names and the port until Resume, for another process that
// has the socket to take.
func (a *Announcer) Suspend() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.suspended = true
	a.stop()
}

// Resume undoes Suspend.
func (a *Announcer) Resume() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.suspended && !a.closed {
		a.suspended = false
		a.start(firstRetry)
	}
}

// Close gives up the names and the port. It leaves the socket and its streams alone.
func (a *Announcer) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.stop()
	listeners.forget(a.bound.Addr) // this process may have dialed it
}

func (a *Announcer) stop() {
	if a.retry != nil {
		a.retry.Stop()
	}
	for _, c := range [...]io.Closer{a.paths[config.RDMA], a.paths[config.SHM], a.name} {
		if c != nil {
			c.Close()
		}
	}
	a.name, a.paths = nil, [config.Transports]io.Closer{}
	sightings.forget(a.bound.Addr.Port())
}

// Accepted returns the stream of a connection that has just been accepted, which
// then owns c. If the connection is to stay plain, it returns nil. It also says why
// each faster transport is not used. With neither, the connection was a visit (see
// host.MarkVisit), which the caller must close and not hand out.
func (a *Announcer) Accepted(c stream.Anchor) (*stream.Stream, *config.Misses) {
	misses := a.misses.Load()
	local, remote := host.AddrPort(c.LocalAddr()), host.AddrPort(c.RemoteAddr())
	hops := host.ArrivalHops(socketOf(c), remote.Addr())
	if hops == host.VisitHops {
		if peer, err := a.ns.FindConnected(remote, local); err == nil && peer.MayBeVisit {
			return nil, nil
		}
	}
	if excluded := a.cfg.ExcludedPeer(remote.Addr()); excluded != nil {
		return nil, new(config.Missed(excluded))
	}
	switch {
	case markLocal.isIn(hops) && a.cfg.Allowed.Has(config.SHM):
		way := &shmAcceptor{shmEnds{a.ns, local, remote, a.cfg}}
		return newStream(c, Config{Settings: a.cfg, Way: way, Check: way.check}), &noMisses
	case markRDMA.isIn(hops):
		if s := a.acceptedRDMA(c, remote); s != nil {
			return s, &config.Misses{config.SHM: misses[config.SHM]}
		}
	case markDirectory.isIn(hops):
		if s := a.acceptedDirectory(c, remote); s != nil {
			return s, &noMisses
		}
	}
	return nil, misses
}

var noMisses config.Misses
