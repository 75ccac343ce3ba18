package cm

import (
	"io"
	"net/netip"
	"sync"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/sdp"
)

// A door is the RDMA port on which dialers wait. Connections to different servers
// can have the same TCP port, and then share it.
type door struct {
	listener io.Closer
	waiting  map[netip.AddrPort]chan knock // by acceptor
}

type knock struct {
	request *rdmacm.Request
	hello   sdp.Hello
}

var doors struct {
	opening sync.Mutex // held while one opens or closes, and before mu
	mu      sync.Mutex
	open    map[netip.AddrPort]*door
}

// openDoor waits at local's port for a knock from acceptor, until stop.
func openDoor(local, acceptor netip.AddrPort, cfg *config.Config) (_ <-chan knock, stop func(), err error) {
	at := netip.AddrPortFrom(netip.IPv6Unspecified(), local.Port())
	if local.Addr().Is4() {
		at = netip.AddrPortFrom(netip.IPv4Unspecified(), local.Port())
	}
	doors.opening.Lock()
	defer doors.opening.Unlock()
	d := doors.open[at]
	if d == nil {
		d = &door{waiting: map[netip.AddrPort]chan knock{}}
		if d.listener, err = rdmacm.Listen(at, rdmacm.ListenOptions{Config: cfg, V6Only: true, Handle: d.knocked}); err != nil {
			return nil, nil, err
		}
		if doors.open == nil {
			doors.open = map[netip.AddrPort]*door{}
		}
		doors.open[at] = d
	}
	knocks := make(chan knock, 1)
	doors.mu.Lock()
	defer doors.mu.Unlock()
	if d.waiting[acceptor] != nil {
		return nil, nil, errNotYet // for a connection from another address of ours
	}
	d.waiting[acceptor] = knocks
	return knocks, func() { d.leave(at, acceptor, knocks) }, nil
}

func (d *door) leave(at, acceptor netip.AddrPort, knocks chan knock) {
	doors.opening.Lock()
	defer doors.opening.Unlock()
	doors.mu.Lock()
	delete(d.waiting, acceptor)
	empty := len(d.waiting) == 0
	doors.mu.Unlock()
	select {
	case k := <-knocks:
		k.request.Reject(config.RefusedClosed)
	default:
	}
	if empty {
		delete(doors.open, at)
		d.listener.Close()
	}
}

// knocked must not block.
func (d *door) knocked(r *rdmacm.Request) {
	hello, err := sdp.ParseHello(r.Data)
	doors.mu.Lock()
	knocks := d.waiting[netip.AddrPortFrom(netip.AddrFrom16(hello.Nonce).Unmap(), hello.Port)]
	if err == nil {
		select {
		case knocks <- knock{r, hello}:
			r = nil
		default:
		}
	}
	doors.mu.Unlock()
	if r != nil {
		r.Reject(config.RefusedAddress)
	}
}
