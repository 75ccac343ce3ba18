package cm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/sdp"
)

// DialRDMA connects to remote over RDMA. The local address may be the zero
// value, and its port zero.
func DialRDMA(ctx context.Context, local, remote netip.AddrPort, cfg *config.Config) (Conn, error) {
	if err := rdmacm.Check(); err != nil {
		return Conn{}, err
	}
	remote = netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())
	local, err := rdmaSource(local, remote)
	if err != nil {
		return Conn{}, err
	}
	d := rdmaDial{cfg: cfg, remote: remote}
	c, err := d.run(ctx, local)
	if errors.Is(err, rdmacm.ErrNarrower) {
		c, err = d.run(ctx, local)
	}
	if err != nil && ctx.Err() != nil {
		return Conn{}, ctx.Err()
	}
	return c, err
}

// rdmaSource decides whether to try at all, and from which address.
func rdmaSource(local, remote netip.AddrPort) (netip.AddrPort, error) {
	from, to := local.Addr().Unmap(), remote.Addr()
	if to.IsLoopback() || to.IsUnspecified() || from.IsLoopback() {
		return local, rdmacm.ErrLoopback
	}
	way, _ := host.Here.RouteTo(to) // without it, the kernel chooses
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
	cfg    *config.Config
	remote netip.AddrPort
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
		_ = port.Close()
		return Conn{}, err
	}
	l.Hold(port)
	stream := sdp.Open(l, ours, theirs, d.cfg)
	if err := stream.Confirm(); err != nil {
		stream.Abort()
		return Conn{}, &config.Unavailable{Cause: "the RDMA handshake was cut off", Err: err}
	}
	return Conn{Stream: stream, Local: port.addr, Remote: d.remote, RDMA: true}, nil
}

// newLink takes the TCP port's number for RDMA too, so that dialers do not sit
// on the ports that listeners are given.
func (d *rdmaDial) newLink(ctx context.Context, local netip.AddrPort) (*rdma.Link, error) {
	e, err := rdmacm.Bind(host.IndexZone(local), d.cfg)
	if err != nil {
		return nil, err
	}
	var l *rdma.Link
	err = e.Resolve(ctx, host.IndexZone(d.remote))
	if err == nil {
		l, err = rdma.NewLink(ctx, e, d.cfg)
	}
	if err != nil {
		e.Close()
	}
	return l, err
}

func (d *rdmaDial) handshake(ctx context.Context, l *rdma.Link, port *proofPort, ours sdp.Hello) (theirs sdp.Hello, err error) {
	reply, err := l.Connect(ctx, ours.AppendRequest(nil))
	if err != nil {
		return theirs, err
	}
	if theirs, err = sdp.ParseHelloAck(reply); err != nil {
		return theirs, &config.Unavailable{Cause: "what serves that RDMA port is not sdpnet", Err: fmt.Errorf("%w: %w", errUnproven, err)}
	}
	return theirs, port.challenge(ctx, d.remote, proofOf(ours.Nonce), l.Over())
}
