package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/setup"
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
	id       verbs.ID
	route    verbs.Route
	config   *setup.Config
	listener *Listener // set if the endpoint listens

	// The RDMA reads that may be outstanding in each direction.
	readsServed, readsSent uint8

	lossTimeout time.Duration

	device atomic.Pointer[Device] // set once the ID is bound to one
	owner  atomic.Pointer[Owner]

	events  chan verbs.Event // the success that a step is waiting for
	endOnce sync.Once
	ending  verbs.Event   // set before over is closed
	over    chan struct{} // closed by the event after which no other matters
}

func newEndpoint(space verbs.PortSpace, config *setup.Config, listener *Listener) (*Endpoint, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	manager.mu.Lock()
	defer manager.mu.Unlock()
	id, err := manager.channel.CreateID(space)
	if err != nil {
		return nil, Explain("rdma_create_id", err)
	}
	if config.TrafficClass != 0 {
		if err := id.SetTrafficClass(config.TrafficClass); err != nil {
			_ = id.Destroy()
			return nil, Explain("setting the traffic class", err)
		}
	}
	e := adopt(id)
	e.config, e.listener = config, listener
	return e, nil
}

// Local is the endpoint's address. A zone is an interface's index.
func (e *Endpoint) Local() netip.AddrPort { return e.route.Local }

// Remote is the peer's address, as the peer states it.
func (e *Endpoint) Remote() netip.AddrPort { return e.route.Remote }

// Over is closed when the endpoint has lost its peer or its device.
func (e *Endpoint) Over() <-chan struct{} { return e.over }

// Close frees the endpoint, which must have no queue pair attached.
func (e *Endpoint) Close() {
	if e.device.Load() == nil && e.id.Route().Context != 0 {
		_ = e.attach() // librdmacm has opened the device, so we must watch for its removal
	}
	e.destroy()
	if d := e.device.Load(); d != nil {
		d.Release()
	}
}

func (e *Endpoint) destroy() {
	manager.mu.Lock()
	delete(manager.endpoints, e.id)
	manager.mu.Unlock()
	_ = e.id.Destroy() // the library frees it even if the kernel already has
}

// deliver runs on the manager's goroutine, and must not block.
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
			d.remove()
		}
	case verbs.AddrChange:
		if e.listener == nil {
			return // a connection goes on for as long as its path does
		}
	case verbs.AddrError, verbs.RouteError, verbs.ConnectError, verbs.Unreachable, verbs.Rejected, verbs.Disconnected:
	default:
		return
	}
	e.endOnce.Do(func() {
		e.ending = event
		close(e.over)
	})
	if o := e.owner.Load(); o != nil {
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
	if manager.endpoints[e.id] == e {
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
	if d.Attr.IWARP && avoidsIWARP(e.config) {
		return errIWARP
	}
	return nil
}

func avoidsIWARP(config *setup.Config) bool { return config.NoIWARP || config.Fallback }

func (e *Endpoint) bind(addr netip.AddrPort) error {
	switch err := e.id.Bind(addr); {
	case err == nil:
		return e.attach()
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENOENT):
		return noAdapter(addr.Addr().String(), err)
	case errors.Is(err, syscall.EADDRINUSE), errors.Is(err, syscall.EADDRNOTAVAIL):
		// The second is what a clash with a wildcard gives.
		return portTaken(addr)
	default:
		return Explain("rdma_bind_addr", err)
	}
}

// Bind returns an endpoint from which to dial. The address may be a wildcard,
// and the port is only a preference. A zone must be an interface's index.
func Bind(local netip.AddrPort, config *setup.Config) (*Endpoint, error) {
	e, err := newEndpoint(verbs.SpaceTCP, config, nil)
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
	if err := e.id.ResolveAddr(remote, resolveTimeout); err != nil {
		return unresolved(err)
	}
	if _, err := e.await(ctx); err != nil {
		return err
	}
	if err := e.attach(); err != nil {
		return err
	}
	if err := e.id.ResolveRoute(resolveTimeout); err != nil {
		return unresolved(err)
	}
	if _, err := e.await(ctx); err != nil {
		return err
	}
	e.route = e.id.Route()
	e.readsServed, e.readsSent = maxReads, maxReads
	return nil
}
