package cm

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// Plan is what a dial has learnt of the listener before it connects.
type Plan struct {
	cfg        *config.Config
	socket     syscall.RawConn
	ns         host.Namespace
	remote     netip.AddrPort
	controlled bool // the program's Control has run on the socket
	misses     config.Misses

	// start makes the stream, or says why not. It is nil if the listener is not ours.
	start     func(anchor) (*stream.Stream, error)
	transport config.Transport

	// directOnly is set if the listener is ours, but takes only direct dials on that transport.
	directOnly config.Transport
}

var (
	errFastOpen   = &config.Unavailable{Cause: "the connection uses TCP Fast Open"}
	errDirectOnly = &config.Unavailable{Cause: "the listener takes only direct dials", Remedy: `dial "sdp"`}
	errRDMAPublic = &config.Unavailable{
		Cause:  "RDMA is tried only toward on-link and private addresses",
		Remedy: `set Options.RDMAAnyAddress at both ends, or dial "rdma"`,
	}
)

// Prepare looks for a listener of ours at remote, and marks the socket if there may be
// one. The socket must not be connected yet, and Dialed must follow once it is. controlled
// says that the program's Control has run on it.
func Prepare(ctx context.Context, socket syscall.RawConn, controlled bool, remote netip.AddrPort, cfg *config.Config) *Plan {
	p := &Plan{cfg: cfg, socket: socket, ns: host.NamespaceOf(socket), remote: remote, controlled: controlled}
	why := p.excluded()
	try := func(t config.Transport, prepare func(context.Context) error) {
		p.misses[t] = cfg.Excluded(t)
		if p.misses[t] == nil {
			p.misses[t] = why
		}
		if p.misses[t] == nil {
			p.transport, p.misses[t] = t, prepare(ctx)
		}
	}
	try(config.SHM, p.prepareLocal)
	if p.start == nil {
		try(config.RDMA, p.prepareRDMA)
	}
	// This comes last, since it cannot tell beforehand whether the listener is ours.
	if p.start == nil && p.directOnly == config.TCP && cfg.Rendezvous != "" && errors.Is(p.misses[config.SHM], shm.ErrNotLocal) {
		try(config.SHM, p.prepareDirectory)
	}
	return p
}

func (p *Plan) excluded() error {
	if err := excludedPort(p.cfg, p.remote.Port()); err != nil {
		return err
	}
	if p.controlled && tcpOption(p.socket, unix.TCP_FASTOPEN_CONNECT) != 0 {
		return errFastOpen
	}
	return p.cfg.ExcludedPeer(p.remote.Addr())
}

// excludedPort returns why no connection to that port may be anchored, or nil.
func excludedPort(cfg *config.Config, port uint16) error {
	if poller.InBubble() {
		return config.ErrInBubble // whose clock and channels our background work cannot share
	}
	return cfg.ExcludedPort(port)
}

// prepareLocal is for a listener in this network namespace.
func (p *Plan) prepareLocal(context.Context) error {
	if to := p.remote.Addr(); to.Is6() && to.IsLinkLocalUnicast() {
		return shm.ErrZone
	}
	listener, err := findListener(p.ns, p.remote)
	switch {
	case err != nil:
		return err
	case listener.kind == plainListener:
		return shm.ErrPlainListener
	// A socket that no Control has touched is like the one that reached the listener.
	case (p.controlled || !listener.reached.Load()) && host.Steered(p.socket):
		return config.ErrSteered
	case listener.kind == directListener:
		// It cannot reset the connection before we have seen that it is the one that was reached.
		p.holdLastAck(true)
		p.directOnly = config.SHM
		return errDirectOnly
	}
	if err := p.mark(markLocal); err != nil {
		return err
	}
	p.start = func(a anchor) (*stream.Stream, error) {
		place := localPlace{p.ns, a.local, a.remote}
		pairing := newSHMDialer(a, place, localID(a.local, a.remote), serverAt(place.realm(), p.remote))
		if listener.reached.Load() {
			pairing.check = place.check
		} else if err := place.check(); err != nil {
			return nil, err
		}
		listener.reached.Store(true)
		return pairing.open(), nil
	}
	return nil
}

// prepareRDMA is for a listener that answers our question.
func (p *Plan) prepareRDMA(ctx context.Context) error {
	to := p.remote.Addr()
	if to.IsLoopback() {
		return rdmacm.ErrLoopback
	}
	if err := rdmacm.Check(); err != nil {
		return err
	}
	source, near := nearby(p.ns, to)
	switch {
	case !near && !p.cfg.AnyAddress:
		return errRDMAPublic
	case p.directOnly != config.TCP:
		return errDirectOnly
	}
	if err := p.mayClaim(); err != nil {
		return err
	}
	deadline, _ := ctx.Deadline()
	err := questions.confirm(ctx, source, p.remote, p.cfg.Patience(deadline))
	if errors.Is(err, errDirectOnly) {
		p.directOnly = config.RDMA
	}
	if err == nil {
		err = p.mark(markRDMA)
	}
	if err == nil {
		began := time.Now()
		p.start = func(a anchor) (*stream.Stream, error) { return newRDMADialer(a, p.remote, began).open(), nil }
	}
	return err
}

// prepareDirectory is for a server that may be another container's on this host.
func (p *Plan) prepareDirectory(context.Context) error {
	if _, near := nearby(p.ns, p.remote.Addr()); !near {
		return shm.ErrNotLocal
	}
	place := directory(p.cfg.Rendezvous)
	server := serverAt(realm{ns: p.ns, directory: true}, p.remote)
	if server.isPlain() {
		return errPlainBehindAddress
	}
	if err := p.mayClaim(); err != nil {
		return err
	}
	if err := p.mark(markDirectory); err != nil {
		return err
	}
	p.holdLastAck(true) // the claim needs our port, and must be there before the server accepts
	p.start = func(a anchor) (*stream.Stream, error) {
		defer p.holdLastAck(false)
		claim, err := place.claim(a.local)
		if err != nil {
			_ = host.SetHopLimit(p.socket, p.remote.Addr(), -1) // the last ACK is what bears the mark
			return nil, err
		}
		return newDirectoryDialer(a, place, claim, server).open(), nil
	}
	return nil
}

// nearby reports whether an address is on-link or private, and which of ours leads there.
func nearby(ns host.Namespace, a netip.Addr) (source netip.Addr, near bool) {
	route, _ := ns.RouteTo(a) // without it, only private addresses count
	return route.Source, route.OnLink || a.IsPrivate()
}

// holdLastAck keeps the listener from accepting the connection, for 200 ms at most.
func (p *Plan) holdLastAck(hold bool) {
	quick := 1
	if hold {
		quick = 0
	}
	_ = p.socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, quick) })
}

func tcpOption(socket syscall.RawConn, name int) (value int) {
	_ = socket.Control(func(fd uintptr) { value, _ = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, name) })
	return value
}

// Dialed returns the stream of the connected socket, which then owns c. If the connection
// is to stay plain, it returns nil. It also says why each faster transport is not used.
func (p *Plan) Dialed(c stream.Anchor) (*stream.Stream, config.Misses) {
	if p.start == nil {
		return nil, p.misses
	}
	a := newAnchor(c, p.cfg)
	p.socket = a.socket
	s, err := p.start(a)
	p.misses[p.transport] = err
	if p.misses[config.RDMA] == nil {
		p.misses[config.RDMA] = err
	}
	return s, p.misses
}

// Failed says that the socket could not be connected.
func (p *Plan) Failed() {
	if p.start != nil && p.transport == config.RDMA {
		questions.answered.forget(p.remote) // what listens there next may not be ours
	}
}

// servesTCP has the listeners that seemed to take only direct dials over RDMA, and then
// did not reset one by TCP. Anyone can hold an RDMA port.
var servesTCP cache[netip.AddrPort, bool]

// OnlyDirect reports whether the dial has reached a listener of ours that resets plain
// clients, so that it should go direct. c is nil if the dial was reset before it returned.
func (p *Plan) OnlyDirect(ctx context.Context, c stream.Anchor) bool {
	if p.directOnly == config.TCP || c == nil {
		return p.directOnly == config.RDMA
	}
	a := newAnchor(c, p.cfg)
	p.socket = a.socket
	if p.directOnly == config.SHM {
		defer p.holdLastAck(false)
		return localPlace{p.ns, a.local, a.remote}.check() == nil
	}
	deadline, _ := ctx.Deadline()
	giveUp := time.Now().Add(p.cfg.Patience(deadline))
	for !servesTCP.get(p.remote) {
		switch events := host.Poll(a.socket, unix.POLLIN); {
		case events&unix.POLLERR != 0:
			return true
		case events != 0 || time.Now().After(giveUp):
			servesTCP.put(p.remote, true, time.Minute)
		case sleep(ctx, time.Millisecond) != nil:
			return false
		}
	}
	return false
}
