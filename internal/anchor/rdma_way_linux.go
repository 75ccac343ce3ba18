package anchor

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/stream"
	"github.com/sdpnet/sdpnet/sdp"
)

// On RDMA the dialer waits, on the number of its TCP port, and the acceptor knocks.
// So it does not matter which process has accepted, or whether its listener is
// still there.

const (
	// anchoredLoss is how long a link rides out loss when the anchor can take over.
	anchoredLoss = time.Second

	// answerWait is how long a knock waits for the dialer's host, at least.
	answerWait = 3 * time.Second

	// maxAddrs is how many addresses of each end are tried.
	maxAddrs = 4
)

// rdmaEnds is an anchor between two hosts that have RDMA.
type rdmaEnds struct {
	local, remote netip.AddrPort
	socket        syscall.RawConn
	cfg           *config.Config
}

func newRDMAEnds(a stream.Anchor, cfg *config.Config) rdmaEnds {
	return rdmaEnds{host.AddrPort(a.LocalAddr()), host.AddrPort(a.RemoteAddr()), socketOf(a), cfg}
}

func (rdmaEnds) Transport() config.Transport { return config.RDMA }

// settings are those of the next link.
func (e rdmaEnds) settings() *config.Config {
	cfg := *e.cfg
	cfg.LossTimeout = anchoredLoss
	if cfg.TrafficClass == 0 {
		level, option := unix.IPPROTO_IPV6, unix.IPV6_TCLASS
		if e.local.Addr().Is4() {
			level, option = unix.IPPROTO_IP, unix.IP_TOS
		}
		_ = e.socket.Control(func(fd uintptr) {
			class, _ := unix.GetsockoptInt(int(fd), level, option)
			cfg.TrafficClass = uint8(max(class, 0)) &^ 3 // less the bits of ECN
		})
	}
	return &cfg
}

// ownAddrs are the addresses of our adapters that are of the anchor's family.
func (e rdmaEnds) ownAddrs() []netip.Addr {
	addrs := slices.DeleteFunc(slices.Clone(rdmacm.Addrs()), func(a netip.Addr) bool { return a.Is4() != e.local.Addr().Is4() })
	return addrs[:min(len(addrs), maxAddrs)]
}

// bindingOf names a link by its two RDMA ends.
func bindingOf(dialer, acceptor netip.AddrPort) []byte {
	b, _ := netip.AddrPortFrom(plain(dialer.Addr()), dialer.Port()).AppendBinary(nil)
	b, _ = netip.AddrPortFrom(plain(acceptor.Addr()), acceptor.Port()).AppendBinary(b)
	return b
}

// spareEnd is an RDMA address from which to connect. Its port is above TCP's usual
// ephemeral ones, whose numbers listeners and waiting dialers need.
func spareEnd(source, to netip.Addr) netip.AddrPort {
	const first = 61000
	switch {
	case source.IsValid():
	case to.Is4():
		source = netip.IPv4Unspecified()
	default:
		source = netip.IPv6Unspecified()
	}
	if source.IsLinkLocalUnicast() && source.Zone() == "" {
		source = source.WithZone(to.Zone())
	}
	return host.IndexZone(netip.AddrPortFrom(source, uint16(first+rand.N(1<<16-first))))
}

// rdmaAcceptor is the acceptor's way to RDMA.
type rdmaAcceptor struct {
	rdmaEnds

	mu     sync.Mutex
	theirs []netip.Addr // the dialer's other adapters, once it has told us
	last   path         // the one that was last answered
}

// path is the addresses of two adapters.
type path struct{ from, to netip.Addr }

// paths lists the ways to the dialer's host, the likeliest first.
func (a *rdmaAcceptor) paths() []path {
	a.mu.Lock()
	theirs, last := slices.Clone(a.theirs), a.last
	a.mu.Unlock()
	paths := []path{{a.local.Addr(), a.remote.Addr()}}
	for _, to := range theirs {
		route, err := host.Here.RouteTo(to)
		if err != nil || !route.OnLink || route.Local && to != a.remote.Addr() {
			continue
		}
		for _, from := range a.ownAddrs() {
			if p := (path{from, to}); p != paths[0] && from == route.Source {
				paths = slices.Insert(paths, 1, p) // the others may each cost a wait
			} else if p != paths[0] {
				paths = append(paths, p)
			}
		}
	}
	if i := slices.Index(paths, last); i > 0 {
		paths[0], paths[i] = paths[i], paths[0]
	}
	return paths
}

func (a *rdmaAcceptor) hear(hint [32]byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for b := range slices.Chunk(hint[:], 16) {
		addr := netip.AddrFrom16([16]byte(b)).Unmap()
		if addr.IsGlobalUnicast() && addr.Is4() == a.remote.Addr().Is4() && !slices.Contains(a.theirs, addr) && len(a.theirs) < maxAddrs {
			a.theirs = append(a.theirs, addr)
		}
	}
}

func (a *rdmaAcceptor) Meet(ctx context.Context) (m Meeting, err error) {
	if err := rdmacm.Check(); err != nil {
		return m, err
	}
	var first error
	for _, p := range a.paths() {
		if m, err = a.knock(ctx, p); errors.Is(err, rdmacm.ErrNarrower) {
			m, err = a.knock(ctx, p)
		}
		refused := errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, config.RefusedMemory)
		if err == nil || refused {
			a.mu.Lock()
			a.last = p
			a.mu.Unlock()
		}
		switch {
		case refused:
			return m, ErrNotYet
		case err == nil || ctx.Err() != nil:
			return m, err
		case first == nil:
			first = err
		}
	}
	return m, first
}

func (a *rdmaAcceptor) knock(ctx context.Context, p path) (m Meeting, err error) {
	cfg := a.settings()
	wait := func(step func(context.Context) error) error {
		waiting, cancel := context.WithTimeout(ctx, max(answerWait, min(cfg.HandshakeTimeout, 2*answerWait)))
		defer cancel()
		err := step(waiting)
		if errors.Is(err, context.DeadlineExceeded) {
			return rdmacm.ErrNoAnswer
		}
		return err
	}
	e, err := rdmacm.Bind(spareEnd(p.from, p.to), cfg)
	if err != nil {
		return m, err
	}
	to := netip.AddrPortFrom(p.to, a.remote.Port())
	var l *rdma.Link
	if err = wait(func(ctx context.Context) error { return e.Resolve(ctx, host.IndexZone(to)) }); err == nil {
		l, err = rdma.NewLink(ctx, e, cfg)
	}
	if err != nil {
		e.Close()
		return m, err
	}
	m = Meeting{Link: l, Ours: sdp.NewHello(l, cfg), Adapter: adapterOf(e), Binding: bindingOf(to, e.Local()), Hear: a.hear}
	m.Ours.Port, m.Ours.Nonce, m.Ours.IPv6 = a.local.Port(), plain(a.local.Addr()).As16(), p.to.Is6()
	err = wait(func(ctx context.Context) error {
		ack, err := l.Connect(ctx, m.Ours.AppendRequest(nil))
		if err == nil {
			m.Theirs, err = sdp.ParseHelloAck(ack)
		}
		return err
	})
	if err != nil {
		l.Close(link.Abandon)
		return Meeting{}, err
	}
	return m, nil
}

func adapterOf(e *rdmacm.Endpoint) string {
	if d, err := e.Device(); err == nil {
		return d.Attr.Name
	}
	return ""
}

// rdmaDialer is the dialer's way to RDMA.
type rdmaDialer struct{ rdmaEnds }

// PeerIsPlain is called by the stream. The next dial must ask again.
func (d *rdmaDialer) PeerIsPlain() { listeners.forget(d.remote) }

func (d *rdmaDialer) Meet(ctx context.Context) (m Meeting, err error) {
	cfg := d.settings()
	r, theirs, err := d.awaitKnock(ctx, cfg)
	if err != nil {
		return m, err
	}
	l, err := rdma.NewLink(ctx, r.Endpoint, cfg)
	if err != nil {
		if r.Reject(config.RefusedMemory); errors.Is(err, rdmacm.ErrNarrower) {
			err = ErrNotYet // the acceptor knocks again, with smaller packets
		}
		return m, err
	}
	m = Meeting{
		Link: l, Ours: sdp.NewHello(l, cfg), Theirs: theirs, Adapter: adapterOf(r.Endpoint),
		Binding: bindingOf(netip.AddrPortFrom(r.Local().Addr(), d.local.Port()), r.Remote()),
	}
	if err := l.Accept(m.Ours.AppendAck(nil)); err != nil {
		l.Close(link.Abandon)
		return Meeting{}, err
	}
	for addrs := range slices.Chunk(d.ownAddrs(), 2) {
		var hint [32]byte
		for i, a := range addrs {
			*(*[16]byte)(hint[16*i:]) = a.As16()
		}
		m.Hints = append(m.Hints, hint)
	}
	return m, nil
}

func (d *rdmaDialer) awaitKnock(ctx context.Context, cfg *config.Config) (*rdmacm.Request, sdp.Hello, error) {
	acceptor := netip.AddrPortFrom(plain(d.remote.Addr()), d.remote.Port())
	knocks, stop, err := openDoor(d.local, acceptor, cfg)
	if err != nil {
		return nil, sdp.Hello{}, err
	}
	defer stop()
	timeout := time.NewTimer(waitFor)
	defer timeout.Stop()
	select {
	case k := <-knocks:
		return k.request, k.hello, nil
	case <-timeout.C:
	case <-ctx.Done():
	}
	return nil, sdp.Hello{}, ErrNobodyCame
}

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
		return nil, nil, ErrNotYet // for a connection from another address of ours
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
