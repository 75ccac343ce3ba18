package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	resolveTimeout = 5 * time.Second

	// maxReads is the most RDMA reads that are outstanding in one direction.
	maxReads = 16
)

// Endpoint is an ID of the connection manager: a listener, or one end of a
// connection. Its owner calls one method at a time.
type Endpoint struct {
	channel  *channel
	id       verbs.ID
	route    verbs.Route
	cfg      *config.Config
	listener *Listener // set if the endpoint listens

	// The RDMA reads that may be outstanding in each direction.
	readsServed, readsSent uint8

	ourQP, theirQP uint32 // their numbers, once known

	lossTimeout time.Duration
	mtu         int // of the path, once CheckMTU has run

	requested bool   // the peer began the connection
	refusal   []byte // replaces any other answer, if the request is rejected

	// connecting counts an rdma_connect that its caller has stopped waiting for.
	connecting sync.WaitGroup

	device atomic.Pointer[Device] // set once the ID is bound to one
	owner  atomic.Pointer[Owner]

	events  chan verbs.Event // the success that a step is waiting for
	endOnce sync.Once
	ending  verbs.Event   // set before over is closed
	over    chan struct{} // closed by the event after which no other matters
}

func newEndpoint(cfg *config.Config, listener *Listener) (*Endpoint, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	manager.mu.Lock()
	defer manager.mu.Unlock()
	c, err := holdChannel()
	if err != nil {
		return nil, err
	}
	id, err := c.handle.CreateID(verbs.SpaceTCP)
	if err != nil {
		if errors.Is(err, syscall.EACCES) {
			refused.Store(true)
		}
		c.release()
		return nil, Explain("rdma_create_id", err)
	}
	if cfg.TrafficClass != 0 {
		if err := id.SetTrafficClass(cfg.TrafficClass); err != nil {
			_ = id.Destroy()
			c.release()
			return nil, Explain("setting the traffic class", err)
		}
	}
	e := c.adopt(id, cfg)
	e.listener = listener
	return e, nil
}

// Scope is where the endpoint's events are delivered.
func (e *Endpoint) Scope() Scope { return e.channel.scope }

// Local is the endpoint's address. A zone is an interface's index.
func (e *Endpoint) Local() netip.AddrPort { return e.route.Local }

// Remote is the peer's address, as the peer states it.
func (e *Endpoint) Remote() netip.AddrPort { return e.route.Remote }

// Over is closed when the endpoint has lost its peer or its device.
func (e *Endpoint) Over() <-chan struct{} { return e.over }

// Close frees the endpoint, which must have no queue pair attached.
func (e *Endpoint) Close() {
	e.connecting.Wait()
	if e.device.Load() == nil && e.id.Route().Context != 0 {
		_ = e.attach() // librdmacm has opened the device, so we must watch for its removal
	}
	manager.mu.Lock()
	delete(e.channel.endpoints, e.id)
	manager.mu.Unlock()
	_ = e.id.Destroy() // the library frees it even if the kernel already has
	manager.mu.Lock()
	e.channel.release()
	manager.mu.Unlock()
	if d := e.device.Load(); d != nil {
		d.Release()
	}
}

// deliver runs on the channel's goroutine, and must not block.
func (e *Endpoint) deliver(event verbs.Event) {
	switch event.Type {
	case verbs.AddrResolved, verbs.RouteResolved, verbs.Established, verbs.ConnectResponse:
		select {
		case e.events <- event:
		default:
		}
		if o := e.owner.Load(); o != nil && (*o).Failed() {
			e.disconnectAgain()
		}
		return
	case verbs.DeviceRemoval:
		if d := e.device.Load(); d != nil {
			d.removed.Store(true)
		}
	case verbs.AddrChange:
		if e.listener == nil {
			return // a connection goes on for as long as its path does
		}
	case verbs.AddrError, verbs.RouteError, verbs.ConnectError, verbs.Unreachable, verbs.Rejected, verbs.Disconnected, withdrawn:
	default:
		return
	}
	e.endOnce.Do(func() {
		e.ending = event
		close(e.over)
	})
	if o := e.owner.Load(); o != nil && (event.Type == verbs.DeviceRemoval || event.Type == withdrawn) {
		(*o).Evict(endError(event))
	} else if o != nil {
		(*o).Fail(endError(event))
	}
	if e.listener != nil {
		e.listener.changed()
	}
}

func (e *Endpoint) ended() bool {
	select {
	case <-e.over:
		return true
	default:
		return false
	}
}

// disconnectAgain is for a connection that ended before the last step of its handshake
// came. Until then the kernel takes a disconnect, but does not tell the peer.
func (e *Endpoint) disconnectAgain() {
	manager.mu.Lock() // keeps the ID and its queue pair from being destroyed
	defer manager.mu.Unlock()
	if e.channel.endpoints[e.id] == e {
		_ = e.id.Disconnect() // failing that, destroying the ID tells the peer
	}
}

// await waits for the outcome of the step that was just started.
func (e *Endpoint) await(ctx context.Context) (verbs.Event, error) {
	select {
	case event := <-e.events:
		return event, nil
	case <-e.over:
		return verbs.Event{}, dialError(e.ending)
	case <-ctx.Done():
		return verbs.Event{}, ctx.Err()
	}
}

// attach notes the device to which the ID has been bound, if there is one.
func (e *Endpoint) attach() error {
	if e.device.Load() != nil {
		return nil
	}
	if e.route = e.id.Route(); e.route.Context == 0 {
		return nil
	}
	d, err := acquireDevice(e.route)
	if err != nil {
		return err
	}
	e.device.Store(d)
	if d.Attr.IWARP && avoidsIWARP(e.cfg) {
		return errIWARP
	}
	return nil
}

func avoidsIWARP(cfg *config.Config) bool { return cfg.NoIWARP || cfg.Fallback }

func (e *Endpoint) bind(addr netip.AddrPort) error {
	switch err := e.id.Bind(addr); {
	case err == nil:
		return e.attach()
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENOENT):
		return noAdapter(addr.Addr().String(), err)
	case errors.Is(err, syscall.EADDRINUSE), errors.Is(err, syscall.EADDRNOTAVAIL):
		// The second is what a clash with a wildcard gives.
		return portTaken(addr)
	case errors.Is(err, syscall.EACCES) && addr.Port() > 0 && addr.Port() < 1024 && !credentialsChanged():
		return &config.Unavailable{Cause: "RDMA ports below 1024 are privileged", Remedy: "grant CAP_NET_BIND_SERVICE", Err: err}
	default:
		return Explain("rdma_bind_addr", err)
	}
}

// Bind returns an endpoint from which to dial. The address may be a wildcard,
// and the port is only a preference. A zone must be an interface's index.
func Bind(local netip.AddrPort, cfg *config.Config) (*Endpoint, error) {
	e, err := newEndpoint(cfg, nil)
	if err != nil {
		return nil, err
	}
	err = e.bind(local)
	if errors.Is(err, syscall.EADDRINUSE) {
		err = e.bind(netip.AddrPortFrom(local.Addr(), 0))
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// Resolve finds the device and the path that lead to remote.
func (e *Endpoint) Resolve(ctx context.Context, remote netip.AddrPort) error {
	return e.resolve(ctx, remote, mtuLimits.of(remote.Addr()))
}

// resolve keeps the path's MTU to limit, unless that is zero.
func (e *Endpoint) resolve(ctx context.Context, remote netip.AddrPort, limit int) error {
	if err := e.id.ResolveAddr(remote, resolveTimeout); err != nil {
		return unresolved(err)
	}
	if _, err := e.await(ctx); err != nil {
		return err
	}
	if err := e.attach(); err != nil {
		return err
	}
	if limit > 0 && !e.device.Load().Attr.IWARP {
		if err := e.takeNarrowedPath(ctx, remote, limit); err != nil {
			return err
		}
	} else if err := e.id.ResolveRoute(resolveTimeout); err != nil {
		return unresolved(err)
	}
	if _, err := e.await(ctx); err != nil {
		return err
	}
	e.route = e.id.Route()
	e.readsServed, e.readsSent = maxReads, maxReads
	return nil
}
