package cm

import (
	"errors"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// A listener's sign is one of two abstract names, so that its successor can have one
// before it has gone. Anyone can put up a sign, and all that it brings about is a mark.
const signs = 2

func signName(inode uint32, i int) string { return shm.RendezvousName(inode) + "/" + strconv.Itoa(i) }

func hasSign(ns host.Namespace, inode uint32) (has bool, err error) {
	for i := 0; i < signs && !has && err == nil; i++ {
		has, err = ns.HasName(signName(inode, i))
	}
	return has, err
}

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

	// For oursFor after a lookup, seeing its sign is enough for one of ours.
	oursFor = time.Second
)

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

var sightings cache[serverKey, sighting]

// findListener returns the listener that a connection to addr would reach, if nothing
// redirects it.
func findListener(ns host.Namespace, addr netip.AddrPort) (sighting, error) {
	key := serverKey{realm{ns: ns}, addr}
	last, now := sightings.get(key), time.Now()
	if last.kind != directListener && last.run >= quickRun && now.Sub(last.at) < unseenFor {
		return last, nil
	}
	seen, signed := last, false
	if last.kind == anchoredListener && now.Sub(last.found) < oursFor {
		signed, _ = hasSign(ns, last.socket.Inode)
	}
	if !signed {
		var err error
		seen = sighting{found: now, reached: new(atomic.Bool)}
		if seen.socket, seen.kind, err = lookUpListener(ns, addr); err != nil || ns == host.Here {
			return seen, err
		}
	}
	seen.at, seen.run = now, 0
	if seen.socket.Inode == last.socket.Inode && now.Sub(last.at) < 2*unseenFor {
		seen.run = min(last.run+1, quickRun)
	}
	sightings.put(key, seen, oursFor)
	return seen, nil
}

// forgetSightings is for a port on which this process has begun or ceased to listen.
func forgetSightings(port uint16) {
	sightings.forgetAll(func(key serverKey) bool { return key.addr.Port() == port })
}

func lookUpListener(ns host.Namespace, addr netip.AddrPort) (socket host.Socket, kind listenerKind, err error) {
	if !isLocal(ns, addr.Addr()) {
		return socket, kind, shm.ErrNotLocal
	}
	if socket, err = ns.FindListener(addr.Addr(), addr); errors.Is(err, unix.ENOENT) {
		return socket, kind, errNoListener
	} else if err != nil {
		return socket, kind, explainLookup(err)
	}
	signed, err := hasSign(ns, socket.Inode)
	if err == nil && !signed {
		if c, refused := callOwner(ns, socket); refused == nil {
			c.Close()
			kind = directListener
			signed, err = hasSign(ns, socket.Inode) // it may have just started
		}
	}
	if signed {
		kind = anchoredListener
	}
	return socket, kind, shm.Explain(err)
}
