package cm

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

var errFixedPort = &config.Unavailable{
	Cause:  "a shared-memory connection cannot have a fixed local port",
	Remedy: "set LocalAddr's port to 0",
}

// DialSHM connects to the listener of remote, which must be on this host. local
// may be the zero value, and its port must be 0.
func DialSHM(ctx context.Context, local, remote netip.AddrPort, cfg *config.Config) (Conn, error) {
	switch {
	case local.Port() != 0:
		return Conn{}, errFixedPort
	case remote.Addr().Zone() != "" || remote.Addr().Is6() && remote.Addr().IsLinkLocalUnicast():
		return Conn{}, shm.ErrZone
	}
	// A trunk that we had may turn out to belong to a listener that has gone.
	for tries := 1; ; tries++ {
		deadline, _ := ctx.Deadline()
		patience := cfg.Patience(deadline)
		t, err := trunks.find(ctx, local.Addr(), remote, patience)
		if err == nil {
			var c Conn
			var port uint16
			c.Stream, port, err = t.open(ctx, remote, patience, cfg)
			if t.alone {
				t.Retire()
			}
			if err == nil {
				c.Local, c.Remote = netip.AddrPortFrom(t.source, port), remote
				return c, nil
			}
		}
		if !errors.Is(err, shm.ErrRetired) || tries == 3 {
			return Conn{}, shm.Explain(err)
		}
	}
}

// open makes a connection, with a visit if the listener asks for that.
func (t *trunk) open(ctx context.Context, remote netip.AddrPort, patience time.Duration, cfg *config.Config) (*sdp.Conn, uint16, error) {
	if !t.needsVisits.Load() {
		stream, port, err := openOn(ctx, t.Dialer, 0, patience, cfg)
		if !errors.Is(err, config.RefusedUnvisited) {
			return stream, port, err
		}
		t.needsVisits.Store(true)
	}
	c, err := visit(ctx, t.source, remote)
	if err != nil {
		return nil, 0, err
	}
	defer c.Close()
	return openOn(ctx, t.Dialer, host.AddrPort(c.LocalAddr()).Port(), patience, cfg)
}

// openOn makes a connection inside a trunk. visitPort is zero if there was no visit.
func openOn(ctx context.Context, t *shm.Dialer, visitPort uint16, patience time.Duration, cfg *config.Config) (*sdp.Conn, uint16, error) {
	l, err := t.Open()
	if err != nil {
		return nil, 0, err
	}
	ours := sdp.NewHello(l, cfg)
	ours.Port = visitPort
	var buf [sdp.HelloLen]byte
	ack, port, err := l.Request(ctx, ours.AppendRequest(buf[:0]), patience)
	if err != nil {
		return nil, 0, err
	}
	theirs, err := sdp.ParseHelloAck(ack)
	if err != nil {
		l.Close(link.Abandon)
		return nil, 0, err
	}
	return sdp.Open(l, ours, theirs, cfg), port, nil
}
