package rdmacm

import "github.com/sdpnet/sdpnet/internal/verbs"

// Endpoint returns the endpoint of a listener that is bound to one address.
func (l *Listener) Endpoint() *Endpoint {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.endpoints[l.addr.Addr()]
}

// Inject acts as if the kernel had reported an event.
func (e *Endpoint) Inject(kind verbs.EventType) { e.deliver(verbs.Event{Type: kind}) }
