package anchor

import (
	"bytes"
	"io"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/rdmacm"
	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// listenRDMA holds the RDMA port for a listener that takes no direct dials.
func (a *Announcer) listenRDMA() (io.Closer, error) {
	if a.bound.Addr.Addr().IsLoopback() {
		return nil, rdmacm.ErrLoopback
	}
	handle := func(r *rdmacm.Request) {
		if !a.Answer(r) {
			r.Reject(setup.RefusedAddress)
		}
	}
	return rdmacm.Listen(a.bound.Addr, rdmacm.ListenOptions{Config: a.cfg, V6Only: a.bound.V6Only, AwaitAdapter: true, Handle: handle})
}

// Answer deals with a request on the listener's RDMA port, if that is a dialer's
// question, and reports whether it was. It does not block.
func (a *Announcer) Answer(r *rdmacm.Request) bool {
	if !a.cfg.Fallback || !bytes.HasPrefix(r.Data, []byte(question[:len(question)-1])) {
		return false
	}
	from := plain(r.Remote().Addr())
	if !a.bound.Serves(r.Local().Addr()) || a.cfg.ExcludedPeer(from) != nil {
		r.Reject(setup.RefusedAddress)
		return true
	}
	a.hosts.add(a, from)
	r.RejectWith([]byte(answer + "\x02"))
	return true
}

func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

// acceptedRDMA returns the stream of a connection whose dialer has asked, and marked it.
func (a *Announcer) acceptedRDMA(c stream.Anchor, remote netip.AddrPort) *stream.Stream {
	if !a.cfg.Allowed.Has(setup.RDMA) || remote.Addr().IsLoopback() || !hasMarkedMSS(socketOf(c)) || !a.hosts.has(a, plain(remote.Addr())) {
		return nil
	}
	return stream.New(c, stream.Config{Settings: a.cfg, Greeted: true, Way: &rdmaAcceptor{rdmaEnds: newRDMAEnds(c, a.cfg)}})
}

const (
	// A host is known for knownFor after its last question, which is longer than its
	// dialers believe the answer.
	knownFor = 6 * believeFor

	maxKnown = 1 << 16
	maxNamed = 256 // each takes a descriptor
)

// knownHosts are the hosts whose dialers have asked. The MSS alone does not make a
// connection ours, since a strange link could give it to a plain one.
//
// Only one process has the RDMA port. If others may accept too, it tells them by
// holding an abstract name for each host.
type knownHosts struct {
	mu      sync.Mutex
	shared  bool
	closed  bool
	asked   map[netip.Addr]time.Time
	names   map[netip.Addr]descriptor
	sweptAt time.Time
}

func hostName(a *Announcer, from netip.Addr) string {
	return "@sdpnet-host/" + strconv.Itoa(int(a.bound.Addr.Port())) + "/" + from.String()
}

func (k *knownHosts) add(a *Announcer, from netip.Addr) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	if now.Sub(k.sweptAt) > knownFor {
		k.sweptAt = now
		k.forget(func(at time.Time) bool { return now.Sub(at) > knownFor })
	}
	if k.asked == nil {
		k.asked, k.names = map[netip.Addr]time.Time{}, map[netip.Addr]descriptor{}
	}
	if _, known := k.asked[from]; known || len(k.asked) < maxKnown {
		k.asked[from] = now
		k.name(a, from)
	}
}

// name does its best. Without the name, the host's connections to other processes
// stay on TCP.
func (k *knownHosts) name(a *Announcer, from netip.Addr) {
	if _, named := k.names[from]; named || !k.shared || k.closed || len(k.names) >= maxNamed {
		return
	}
	switch fd, err := a.ns.TakeName(unix.SOCK_DGRAM, hostName(a, from)); {
	case err != nil:
	case host.DescriptorsScarce(fd):
		unix.Close(fd)
	default:
		k.names[from] = descriptor(fd)
	}
}

func (k *knownHosts) forget(old func(time.Time) bool) {
	for from, at := range k.asked {
		if !old(at) {
			continue
		}
		if fd, named := k.names[from]; named {
			_ = fd.Close()
		}
		delete(k.asked, from)
		delete(k.names, from)
	}
}

func (k *knownHosts) has(a *Announcer, from netip.Addr) bool {
	k.mu.Lock()
	_, known := k.asked[from]
	k.mu.Unlock()
	if !known {
		known, _ = a.ns.HasName(unix.SOCK_DGRAM, hostName(a, from))
	}
	return known
}

func (k *knownHosts) share(a *Announcer) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.shared = true
	for from := range k.asked {
		k.name(a, from)
	}
}

func (k *knownHosts) close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closed = true
	k.forget(func(time.Time) bool { return true })
}
