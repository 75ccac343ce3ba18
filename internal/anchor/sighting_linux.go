package anchor

import (
	"errors"
	"maps"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/shm"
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
	// One of ours is believed for oursFor, and only while it still has its name.
	oursFor = time.Second

	// Nothing tells us that a plain one has gone. It is believed only once it has been
	// seen plainRun times in quick succession, and then only for plainSeenFor.
	plainRun     = 16
	plainSeenFor = 5 * time.Millisecond
)

type place struct {
	ns   host.Namespace
	addr netip.AddrPort
}

type sighting struct {
	socket host.Socket
	kind   listenerKind
	at     time.Time
	run    int
}

type sightingTable struct {
	mu   sync.Mutex
	last map[place]sighting
}

var sightings sightingTable

// find returns the listener that a connection to addr would reach, if nothing
// redirects it.
func (t *sightingTable) find(ns host.Namespace, addr netip.AddrPort) (host.Socket, listenerKind, error) {
	t.mu.Lock()
	last := t.last[place{ns, addr}]
	t.mu.Unlock()
	now := time.Now()
	switch age := now.Sub(last.at); {
	case last.kind == plainListener && last.run >= plainRun && age < plainSeenFor:
		return last.socket, last.kind, nil
	case last.kind == anchoredListener && age < oursFor:
		if there, _ := hasListenerName(ns, last.socket.Inode); there {
			return last.socket, last.kind, nil
		}
	}
	socket, kind, err := lookUpListener(ns, addr)
	if err != nil || ns == host.Here {
		return socket, kind, err
	}
	seen := sighting{socket: socket, kind: kind, at: now}
	if socket.Inode == last.socket.Inode && now.Sub(last.at) < 2*plainSeenFor {
		seen.run = min(last.run+1, plainRun)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.last == nil || len(t.last) >= maxListeners {
		t.last = map[place]sighting{}
	}
	t.last[place{ns, addr}] = seen
	return socket, kind, nil
}

// forget is for a port on which this process has begun to listen.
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
