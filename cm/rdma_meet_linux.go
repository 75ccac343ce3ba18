package cm

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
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
type rdmaEnds struct{ anchor }

// newRDMADialer is for a connection to the listener that answered at dialed. Its dial began
// at that time.
func newRDMADialer(a anchor, dialed netip.AddrPort, began time.Time) *pairing {
	p := &pairing{anchor: a, transport: config.RDMA, dialed: true, way: &rdmaDialer{rdmaEnds{a}}}
	askAgain := func() { questions.answered.forget(dialed) }
	g := p.expectGreeting(nil, askAgain)
	claim := rdmaClaim{a, g, began, time.Now()}
	g.hasten = claim.hasten
	g.withdraw = func() error {
		err := claim.withdraw()
		if err != nil {
			askAgain()
		}
		return err
	}
	return p
}

func newRDMAAcceptor(a anchor, k *askers) *pairing {
	p := &pairing{anchor: a, transport: config.RDMA, way: &rdmaAcceptor{rdmaEnds: rdmaEnds{a}}}
	g := p.offerGreeting(nil, func() error { return k.takeClaim(a.remote, host.DialedSince(a.socket)) })
	g.missed = func(why error) {
		k.removeDue(a.remote)
		p.noGreeting(why)
	}
	k.addDue(a.remote, g)
	return p
}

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

// bindingOf names a connected endpoint's link by its two queue pairs, the dialer's first.
func bindingOf(e *rdmacm.Endpoint, dialed bool) []byte {
	ours, theirs := e.Ends()
	if dialed {
		return slices.Concat(ours, theirs)
	}
	return slices.Concat(theirs, ours)
}

// Spare ports and then after-ports are above TCP's usual ephemeral ones, whose numbers
// listeners and waiting dialers need.
const firstSpare, firstAfterPort = 61000, 64512

// spareEnd is an RDMA address from which to connect.
func spareEnd(source, to netip.Addr) netip.AddrPort {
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
	return host.IndexZone(netip.AddrPortFrom(source, uint16(firstSpare+rand.N(firstAfterPort-firstSpare))))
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

// hear learns the dialer's other adapters, if it has been proven.
func (a *rdmaAcceptor) hear(unproven error, hints [][32]byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := 0; i < 2*len(hints) && unproven == nil; i++ {
		b := hints[i/2][i%2*16:]
		addr := netip.AddrFrom16([16]byte(b)).Unmap()
		if addr.IsGlobalUnicast() && addr.Is4() == a.remote.Addr().Is4() && !slices.Contains(a.theirs, addr) && len(a.theirs) < maxAddrs {
			a.theirs = append(a.theirs, addr)
		}
	}
}

func (a *rdmaAcceptor) meet(ctx context.Context, _ bool) (m meeting, err error) {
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
			return m, errNotYet
		case err == nil || ctx.Err() != nil:
			return m, err
		case first == nil:
			first = err
		}
	}
	return m, first
}

func (a *rdmaAcceptor) knock(ctx context.Context, p path) (m meeting, err error) {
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
	m = meeting{link: l, ours: sdp.NewHello(l, cfg), adapter: adapterOf(e), judged: a.hear}
	m.ours.Port, m.ours.Nonce, m.ours.IPv6 = a.local.Port(), plain(a.local.Addr()).As16(), p.to.Is6()
	err = wait(func(ctx context.Context) error {
		ack, err := l.Connect(ctx, m.ours.AppendRequest(nil))
		if err == nil {
			m.theirs, err = sdp.ParseHelloAck(ack)
		}
		return err
	})
	if err != nil {
		l.Close(link.Abandon)
		return meeting{}, err
	}
	m.binding = bindingOf(e, false)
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

func (d *rdmaDialer) meet(ctx context.Context, _ bool) (m meeting, err error) {
	cfg := d.settings()
	r, theirs, err := d.awaitKnock(ctx, cfg)
	if err != nil {
		return m, err
	}
	l, err := rdma.NewLink(ctx, r.Endpoint, cfg)
	if err != nil {
		if r.Reject(config.RefusedMemory); errors.Is(err, rdmacm.ErrNarrower) {
			err = errNotYet // the acceptor knocks again, with smaller packets
		}
		return m, err
	}
	m = meeting{
		link: l, ours: sdp.NewHello(l, cfg), theirs: theirs, adapter: adapterOf(r.Endpoint),
		binding: bindingOf(r.Endpoint, true),
	}
	if err := l.Accept(m.ours.AppendAck(nil)); err != nil {
		l.Close(link.Abandon)
		return meeting{}, err
	}
	for addrs := range slices.Chunk(d.ownAddrs(), 2) {
		var hint [32]byte
		for i, a := range addrs {
			*(*[16]byte)(hint[16*i:]) = a.As16()
		}
		m.hints = append(m.hints, hint)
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
	return nil, sdp.Hello{}, errNobodyCame
}
