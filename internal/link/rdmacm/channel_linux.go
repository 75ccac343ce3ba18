package rdmacm

import (
	"errors"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// channel is the event channel of one scope. It and its goroutine go with its last
// endpoint.
type channel struct {
	scope   Scope
	handle  verbs.EventChannel
	fd      int
	watcher *Watcher

	endpoints map[verbs.ID]*Endpoint // those that get events
	ids       int                    // those, and the ones that are being destroyed
}

// holdChannel returns the caller's channel, with one more ID counted. The caller
// holds manager.mu.
func holdChannel() (*channel, error) {
	scope := CurrentScope()
	c := manager.channels[scope]
	if c == nil {
		handle, fd, err := verbs.CreateEventChannel()
		if err != nil {
			return nil, explainChannel(err)
		}
		c = &channel{scope: scope, handle: handle, fd: fd, endpoints: map[verbs.ID]*Endpoint{}}
		if c.watcher, err = Watch(fd, c.serve); err != nil {
			handle.Destroy()
			return nil, Explain("watching the event channel", err)
		}
		manager.channels[scope] = c
	}
	c.ids++
	return c, nil
}

// release counts one ID less. The caller holds manager.mu.
func (c *channel) release() {
	if c.ids--; c.ids > 0 {
		return
	}
	delete(manager.channels, c.scope)
	go func() { // the caller may be the watcher
		c.watcher.Stop()
		c.handle.Destroy()
	}()
}

// adopt starts the delivery of id's events. The caller holds manager.mu.
func (c *channel) adopt(id verbs.ID, cfg *config.Config) *Endpoint {
	e := &Endpoint{channel: c, id: id, cfg: cfg, events: make(chan verbs.Event, 1), over: make(chan struct{})}
	c.endpoints[id] = e
	return e
}

func (c *channel) serve() {
	// Any other error concerns one event, or is a shortage that may pass.
	for failures := 0; failures < 100; {
		event, e, child, err := c.nextEvent()
		switch {
		case errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.EBADF):
			return
		case errors.Is(err, syscall.EACCES):
			c.withdraw()
			return
		case err != nil:
			failures++
			time.Sleep(time.Millisecond)
		case child != nil && e != nil:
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
func (c *channel) nextEvent() (event verbs.Event, e, child *Endpoint, err error) {
	manager.mu.Lock()
	defer manager.mu.Unlock()
	if event, err = c.handle.NextEvent(); err != nil {
		return event, nil, nil, err
	}
	if event.Type != verbs.ConnectRequest {
		return event, c.endpoints[event.ID], nil, nil
	}
	c.ids++
	child = c.adopt(event.ID, new(config.Config))
	child.route, child.requested = event.ID.Route(), true
	child.theirQP = event.QPNum
	child.readsServed, child.readsSent = event.ReadsServed, event.ReadsSent
	if e = c.endpoints[event.Listener]; e != nil {
		child.cfg = e.cfg
	}
	return event, e, child, nil
}

// withdraw ends all that is on a channel which the kernel no longer lets us read.
// Closing its descriptor has the kernel reject dialers and disconnect peers.
func (c *channel) withdraw() {
	refused.Store(true)
	manager.mu.Lock()
	endpoints := slices.Collect(maps.Values(c.endpoints))
	manager.mu.Unlock()
	disable(c.fd)
	go c.watcher.Stop()
	for _, e := range endpoints {
		e.deliver(verbs.Event{Type: withdrawn})
	}
}

// withdrawn is our own event for the endpoints of such a channel.
const withdrawn verbs.EventType = -1

// disable closes what a descriptor of the libraries refers to. Its number stays
// taken, so that their own close harms nothing, and their commands fail.
func disable(fd int) {
	if null, err := os.Open(os.DevNull); err == nil {
		_ = unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC) // fails only for a bad descriptor
		null.Close()
	}
}
