package anchor

import (
	"errors"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// listenerKind is what the names of a listener on this host say of it.
type listenerKind uint8

const (
	plainListener listenerKind = iota
	directListener
	anchoredListener
)

// Looking up a listener costs a tenth of a dial, so a run of dials shares the answer.
const (
	// Nothing tells us that a listener has gone. It is believed unseen only once it has
	// been seen quickRun times in quick succession, and then only for unseenFor.
	quickRun  = 16
	unseenFor = 5 * time.Millisecond

	// For oursFor after a lookup, seeing its name is enough for one of ours.
	oursFor = time.Second
)

type place struct {
	ns   host.Namespace
	addr netip.AddrPort
}

type sighting struct {
	socket host.Socket
	kind   listenerKind
	at     time.Time // when it was last seen
	found  time.Time // when it was last looked up
	run    int

	// reached is set once a connection has been seen to reach the listener, and no
	// NAT rule's target. Later dials check that only if they are asked for their path.
	reached *atomic.Bool
}

type sightingTable struct {
	mu   sync.Mutex
	last map[place]sighting
}

var sightings sightingTable

// find returns the listener that a connection to addr would reach, if nothing
// redirects it.
func (t *sightingTable) find(ns host.Namespace, addr netip.AddrPort) (sighting, error) {
	t.mu.Lock()
	last := t.last[place{ns, addr}]
	t.mu.Unlock()
	now := time.Now()
	if last.kind != directListener && last.run >= quickRun && now.Sub(last.at) < unseenFor {
		return last, nil
	}
	seen, named := last, false
	if last.kind == anchoredListener && now.Sub(last.found) < oursFor {
		named, _ = hasListenerName(ns, last.socket.Inode)
	}
	if !named {
		var err error
		seen = sighting{found: now, reached: new(atomic.Bool)}
		if seen.socket, seen.kind, err = lookUpListener(ns, addr); err != nil || ns == host.Here {
			return seen, err
		}
	}
	if seen.at, seen.run = now, 0; seen.socket.Inode == last.socket.Inode && now.Sub(last.at) < 2*unseenFor {
		seen.run = min(last.run+1, quickRun)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.last == nil || len(t.last) >= maxListeners {
		t.last = map[place]sighting{}
	}
	t.last[place{ns, addr}] = seen
	return seen, nil
}

// forget is for a port on which this process has begun or ceased to listen.
func (t *sightingTable) forget(port uint16) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.last, func(p place, _ sighting) bool { return p.addr.Port() == port })
}

func lookUpListener(ns host.Namespace, addr netip.AddrPort) (socket host.Socket, kind listenerKind, err error) {
	if !addr.Addr().IsLoopback() {
		if route, err := ns.RouteTo(addr.Addr()); err != nil || !route.Local {
			return socket, kind, shm.ErrNotLocal
		}
	}
	if socket, err = ns.FindListener(addr.Addr(), addr); errors.Is(err, unix.ENOENT) {
		return socket, kind, errNoListener
	}
	var anchored, direct bool
	if err == nil {
		anchored, err = hasListenerName(ns, socket.Inode)
	}
	if err == nil && !anchored {
		if direct, err = ns.HasName(unix.SOCK_STREAM, shm.RendezvousName(socket.Inode)); direct {
			anchored, err = hasListenerName(ns, socket.Inode) // it may have just started
		}
	}
	if anchored {
		kind = anchoredListener
	} else if direct {
		kind = directListener
	}
	return socket, kind, shm.Explain(err)
}
