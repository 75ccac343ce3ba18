package rdmacm

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// verdictLife is how long a host that had no RDMA is taken to have none.
const verdictLife = time.Second

// manager is the process's event channel. Once open, it stays so.
var manager struct {
	open    atomic.Bool
	verdict atomic.Pointer[verdict]

	// mu is held from the fetching of an event until its endpoint is found, so
	// that an ID's address cannot be reused in between.
	mu        sync.Mutex
	channel   verbs.EventChannel
	endpoints map[verbs.ID]*Endpoint
}

type verdict struct {
	err error
	at  time.Time
}

// Check returns why this process cannot use RDMA at all, or nil. It is cheap.
func Check() error {
	if manager.open.Load() {
		return nil
	}
	if v := manager.verdict.Load(); v != nil && time.Since(v.at).Abs() < verdictLife {
		return v.err
	}
	manager.mu.Lock()
	defer manager.mu.Unlock()
	if manager.open.Load() {
		return nil
	}
	err := openManager()
	if err != nil && !errors.Is(err, syscall.EMFILE) {
		manager.verdict.Store(&verdict{err, time.Now()})
	}
	return err
}

func openManager() error {
	if verbs.Built && !hasDevice() {
		return errNoDevice // without the cost of loading the libraries
	}
	if err := LoadLibraries(); err != nil {
		return err
	}
	channel, fd, err := verbs.CreateEventChannel()
	if err != nil {
		return explainChannel(err)
	}
	if _, err := Watch(fd, serveEvents); err != nil {
		channel.Destroy()
		return Explain("watching the event channel", err)
	}
	manager.channel, manager.endpoints = channel, map[verbs.ID]*Endpoint{}
	manager.open.Store(true)
	return nil
}

func serveEvents() {
	// Any error but EAGAIN concerns one event, or is a shortage that may pass.
	for failures := 0; failures < 100; {
		event, e, child, err := nextEvent()
		switch {
		case errors.Is(err, syscall.EAGAIN):
			return
		case err != nil:
			failures++
			time.Sleep(time.Millisecond)
		case child != nil && e != nil && e.listener != nil:
			e.listener.options.Handle(&Request{Endpoint: child, Data: event.Data})
		case child != nil:
			go child.Close()
		case e != nil:
			e.deliver(event)
		}
	}
}

// nextEvent returns an event and its endpoint, which is nil if that has been
// closed. For a request, that is the listener, and child is the new one.
func nextEvent() (event verbs.Event, e, child *Endpoint, err error) {
	manager.mu.Lock()
	defer manager.mu.Unlock()
	if event, err = manager.channel.NextEvent(); err != nil {
		return event, nil, nil, err
	}
	if event.Type != verbs.ConnectRequest {
		return event, manager.endpoints[event.ID], nil, nil
	}
	child = adopt(event.ID)
	child.route = event.ID.Route()
	child.readsServed, child.readsSent = event.ReadsServed, event.ReadsSent
	child.config = new(setup.Config)
	if e = manager.endpoints[event.Listener]; e != nil {
		child.config = e.config
	}
	return event, e, child, nil
}

// adopt starts the delivery of id's events. The caller holds manager.mu.
func adopt(id verbs.ID) *Endpoint {
	e := &Endpoint{id: id, events: make(chan verbs.Event, 1), over: make(chan struct{})}
	manager.endpoints[id] = e
	return e
}
