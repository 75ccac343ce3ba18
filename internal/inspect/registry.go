package inspect

import (
	"fmt"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/meter"
	"github.com/sdpnet/sdpnet/internal/poller"
	"github.com/sdpnet/sdpnet/internal/setup"
)

// Process is the listeners and fast connections of one process.
type Process struct {
	PID       int        `json:"pid"` // 0 if it is in another PID namespace
	UID       int        `json:"uid"`
	Command   string     `json:"command"`
	Listeners []Listener `json:"listeners"`
	Conns     []Conn     `json:"conns"`
}

// Listener describes a listener.
type Listener struct {
	Addr       string   `json:"addr"`
	Transports []string `json:"transports"`
	Queued     int      `json:"queued"` // connections not yet accepted
}

// Conn describes a connection.
type Conn struct {
	Transport string         `json:"transport"`
	Local     string         `json:"local"`
	Remote    string         `json:"remote"`
	Counters  meter.Counters `json:"counters"`
}

// ConnSource is a live connection.
type ConnSource interface {
	Counters() meter.Counters
}

// ConnRecord is a connection's place in the registry. Its owner fills in the
// exported fields before Add.
type ConnRecord struct {
	Source        ConnSource
	Transport     setup.Transport // the fast one that it has, or may move to
	Anchored      bool
	Local, Remote fmt.Stringer

	prev, next *ConnRecord
}

// Totals sums up the process.
type Totals struct {
	Listeners             int
	SHMConns, RDMAConns   int
	SHMOpened, RDMAOpened uint64
	Counters              meter.Counters // of open and closed connections
}

// ListenerRecord is a listener's place in the registry.
type ListenerRecord struct{ Describe func() Listener }

var registry struct {
	mu        sync.Mutex
	conns     *ConnRecord
	listeners map[*ListenerRecord]struct{}
	totals    Totals // with the counters of closed connections only

	server   *server
	settling bool
}

// Add lists r.
func (r *ConnRecord) Add() {
	g := &registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.next = g.conns; r.next != nil {
		r.next.prev = r
	}
	g.conns = r
	if r.Transport == setup.RDMA {
		g.totals.RDMAConns++
		g.totals.RDMAOpened++
	} else {
		g.totals.SHMConns++
		g.totals.SHMOpened++
	}
	if r.Anchored {
		settleSoon()
	} else {
		settle()
	}
}

// Remove takes r off the list, once, and keeps its counters in the totals.
func (r *ConnRecord) Remove() {
	final := r.Source.Counters()
	final.MemoryHeld = 0
	g := &registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.next != nil {
		r.next.prev = r.prev
	}
	if r.prev != nil {
		r.prev.next = r.next
	} else {
		g.conns = r.next
	}
	r.prev, r.next = nil, nil
	if r.Transport == setup.RDMA {
		g.totals.RDMAConns--
	} else {
		g.totals.SHMConns--
	}
	g.totals.Counters.Add(final)
	settleSoon()
}

// Add lists r.
func (r *ListenerRecord) Add() {
	g := &registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.listeners == nil {
		g.listeners = map[*ListenerRecord]struct{}{}
	}
	g.listeners[r] = struct{}{}
	settle()
}

// Remove takes r off the list.
func (r *ListenerRecord) Remove() {
	registry.mu.Lock()
	defer registry.mu.Unlock()
	delete(registry.listeners, r)
	settleSoon()
}

// settleAfter is how long the server lags behind the first anchored connection and
// the last of any kind, so that a short one does not pay for a socket. It is well
// within the time that a leak checker allows.
const settleAfter = 50 * time.Millisecond

func empty() bool { return registry.conns == nil && len(registry.listeners) == 0 }

// settle has the server run while anything is listed. A synctest bubble may stop
// it, but cannot own its goroutine or a timer.
func settle() {
	switch g := &registry; {
	case empty() && g.server != nil:
		g.server.stop()
		g.server = nil
	case !empty() && g.server == nil && !poller.InBubble():
		g.server = startServer()
	}
}

func settleSoon() {
	switch g := &registry; {
	case g.settling || empty() == (g.server == nil):
	case poller.InBubble():
		settle()
	default:
		g.settling = true
		time.AfterFunc(settleAfter, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.settling = false
			settle()
		})
	}
}

// snapshot copies the lists, so that nothing else is locked under the registry.
func snapshot() (conns []*ConnRecord, listeners []*ListenerRecord, totals Totals) {
	g := &registry
	g.mu.Lock()
	defer g.mu.Unlock()
	for r := g.conns; r != nil; r = r.next {
		conns = append(conns, r)
	}
	for r := range g.listeners {
		listeners = append(listeners, r)
	}
	totals = g.totals
	totals.Listeners = len(listeners)
	return conns, listeners, totals
}

// Sum returns the process's totals.
func Sum() Totals {
	conns, _, totals := snapshot()
	for _, r := range conns {
		totals.Counters.Add(r.Source.Counters())
	}
	return totals
}

func describe() Process {
	conns, listeners, _ := snapshot()
	p := Process{Listeners: []Listener{}, Conns: []Conn{}}
	for _, r := range listeners {
		p.Listeners = append(p.Listeners, r.Describe())
	}
	for _, r := range conns {
		c := Conn{Transport: r.Transport.String(), Local: r.Local.String(), Remote: r.Remote.String(), Counters: r.Source.Counters()}
		p.Conns = append(p.Conns, c)
	}
	return p
}
