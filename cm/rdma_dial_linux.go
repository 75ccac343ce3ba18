package cm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/rdma"
	"github.com/sdpnet/sdpnet/internal/rdmacm"
	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/sdp"
)

var (
	errRDMALoopback = &setup.Unavailable{
		Cause:  "loopback addresses are not served over RDMA",
		Remedy: "use an address that `sdpcat devices` lists",
	}
	errRDMAPublic = &setup.Unavailable{
		Cause:  "RDMA is tried only toward on-link and private addresses",
		Remedy: `set Options.RDMAAnyAddress, or dial "rdma"`,
	}
	// After a failed attempt, the listener could take the fallback from the same
	// port for the proof's connection.
	errRDMAFixedPort = &setup.Unavailable{
		Cause:  "a dial from a fixed port cannot try RDMA and then fall back",
		Remedy: `leave the port of LocalAddr zero, or dial "rdma"`,
	}
)

// DialRDMA connects to remote over RDMA. The local address may be the zero
// value, and its port zero.
func DialRDMA(ctx context.Context, local, remote netip.AddrPort, cfg *setup.Config) (Conn, error) {
	if err := rdmacm.Check(); err != nil {
		return Conn{}, err
	}
	remote = netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())
	local, err := rdmaSource(local, remote, cfg)
	if err != nil {
		return Conn{}, err
	}
	deadline, _ := ctx.Deadline()
	patience := cfg.Patience(deadline)
	if cfg.Fallback {
		if err := rdmaMisses.recall(remote, patience, time.Now()); err != nil {
			return Conn{}, err
		}
	}
	d := rdmaDial{cfg: cfg, remote: remote, patience: patience}
	c, err := d.run(ctx, local)
	if err != nil && ctx.Err() != nil {
		return Conn{}, ctx.Err()
	}
	if cfg.Fallback || err == nil {
		rdmaMisses.record(remote, err, patience, time.Now())
	}
	return c, err
}

// rdmaSource decides whether to try at all, and from which address.
func rdmaSource(local, remote netip.AddrPort, cfg *setup.Config) (netip.AddrPort, error) {
	from, to := local.Addr().Unmap(), remote.Addr()
	switch {
	case to.IsLoopback() || to.IsUnspecified() || from.IsLoopback():
		return local, errRDMALoopback
	case cfg.Fallback && local.Port() != 0:
		return local, errRDMAFixedPort
	}
	way, _ := host.RouteTo(to) // without it, the kernel chooses and only private addresses count
	if cfg.Fallback && !cfg.AnyAddress && !way.OnLink && !to.IsPrivate() {
		return local, errRDMAPublic
	}
	switch {
	case from.IsValid() && !from.IsUnspecified():
	case way.Source.IsValid():
		from = way.Source
	case to.Is4():
		from = netip.IPv4Unspecified()
	default:
		from = netip.IPv6Unspecified()
	}
	if from.Zone() == "" && from.IsLinkLocalUnicast() {
		from = from.WithZone(to.Zone())
	}
	return netip.AddrPortFrom(from, local.Port()), nil
}

// rdmaDial is one attempt.
type rdmaDial struct {
	cfg      *setup.Config
	remote   netip.AddrPort
	patience time.Duration // what is left of it; zero means no limit
}

// wait runs a step that waits for the peer. Only that time counts against the
// patience, since our own set-up says nothing about the peer.
func (d *rdmaDial) wait(ctx context.Context, silence error, step func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if d.patience == 0 {
		return step(ctx)
	}
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, d.patience)
	defer cancel()
	err := step(ctx)
	d.patience = max(d.patience-time.Since(start), 1)
	if errors.Is(err, context.DeadlineExceeded) {
		return silence
	}
	return err
}

func (d *rdmaDial) run(ctx context.Context, local netip.AddrPort) (Conn, error) {
	port, err := bindProofPort(local)
	if err != nil {
		return Conn{}, err
	}
	l, err := d.newLink(ctx, port.addr)
	if err != nil {
		_ = port.Close()
		return Conn{}, err
	}
	ours := sdp.NewHello(l, d.cfg)
	ours.Port, ours.IPv6 = port.addr.Port(), d.remote.Addr().Is6()
	rand.Read(ours.Nonce[:])
	theirs, err := d.handshake(ctx, l, port, ours)
	if err != nil {
		l.Close(link.Abandon)
		port.abandon(d.cfg.Fallback && !errors.Is(err, syscall.ECONNREFUSED))
		return Conn{}, err
	}
	l.Hold(port)
	stream := sdp.Open(l, ours, theirs, d.cfg)
	if err := stream.Confirm(); err != nil {
		stream.Abort()
		return Conn{}, &setup.Unavailable{Cause: "the RDMA handshake was cut off", Err: err}
	}
	return Conn{Stream: stream, Local: port.addr, Remote: d.remote, RDMA: true}, nil
}

// newLink takes the TCP port's number for RDMA too, so that dialers do not sit
// on the ports that listeners are given.
func (d *rdmaDial) newLink(ctx context.Context, local netip.AddrPort) (*rdma.Link, error) {
	e, err := rdmacm.Bind(indexZone(local), d.cfg)
	if err != nil {
		return nil, err
	}
	var l *rdma.Link
	err = d.wait(ctx, rdmacm.ErrNoAnswer, func(ctx context.Context) error { return e.Resolve(ctx, indexZone(d.remote)) })
	if err == nil {
		l, err = rdma.NewLink(e, d.cfg)
	}
	if err != nil {
		e.Close()
	}
	return l, err
}

func (d *rdmaDial) handshake(ctx context.Context, l *rdma.Link, port *proofPort, ours sdp.Hello) (theirs sdp.Hello, err error) {
	var reply []byte
	err = d.wait(ctx, rdmacm.ErrNoAnswer, func(ctx context.Context) (err error) {
		reply, err = l.Connect(ctx, ours.AppendRequest(nil))
		return err
	})
	if err != nil {
		return theirs, err
	}
	if theirs, err = sdp.ParseHelloAck(reply); err != nil {
		return theirs, &setup.Unavailable{Cause: "what serves that RDMA port is not sdpnet", Err: fmt.Errorf("%w: %w", errUnproven, err)}
	}
	return theirs, d.wait(ctx, errNoProof, func(ctx context.Context) error {
		return port.challenge(ctx, d.remote, proofOf(ours.Nonce), l.Over())
	})
}
