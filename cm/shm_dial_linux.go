package cm

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

var (
	errFixedPort = &setup.Unavailable{
		Cause:  "a shared-memory connection cannot have a fixed local port",
		Remedy: "set LocalAddr's port to 0",
	}
	errZone = &setup.Unavailable{
		Cause:  "shared memory does not serve link-local addresses",
		Remedy: "dial a loopback or global address",
	}
)

// DialSHM connects to the listener of remote, which must be on this host. local
// may be the zero value, and its port must be 0.
func DialSHM(ctx context.Context, local, remote netip.AddrPort, cfg *setup.Config) (Conn, error) {
	switch {
	case local.Port() != 0:
		return Conn{}, errFixedPort
	case remote.Addr().Zone() != "" || remote.Addr().Is6() && remote.Addr().IsLinkLocalUnicast():
		return Conn{}, errZone
	}
	// A trunk that we had may turn out to belong to a listener that has gone.
	for tries := 1; ; tries++ {
		deadline, _ := ctx.Deadline()
		patience := cfg.Patience(deadline)
		t, err := trunks.find(ctx, local.Addr(), remote, patience)
		if err == nil {
			var c Conn
			var port uint16
			c.Stream, port, err = openOn(ctx, t.Dialer, patience, cfg)
			if t.alone {
				t.Retire()
			}
			if err == nil {
				c.Local, c.Remote = netip.AddrPortFrom(t.source, port), remote
				return c, nil
			}
		}
		if !errors.Is(err, shm.ErrRetired) || tries == 3 {
			return Conn{}, explainSHM(ctx, err)
		}
	}
}

// openOn makes a connection inside a trunk.
func openOn(ctx context.Context, t *shm.Dialer, patience time.Duration, cfg *setup.Config) (*sdp.Conn, uint16, error) {
	l, err := t.Open()
	if err != nil {
		return nil, 0, err
	}
	ours := sdp.NewHello(l, cfg)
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

// explainSHM gives a failure of the shared-memory path its cause and remedy.
func explainSHM(ctx context.Context, err error) error {
	if _, ok := errors.AsType[*setup.Unavailable](err); ok {
		return err
	}
	if _, ok := errors.AsType[setup.Refusal](err); ok {
		return err
	}
	u := &setup.Unavailable{Cause: "cannot set up shared memory", Err: err}
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return err
	case errors.Is(err, unix.ETIMEDOUT):
		u.Cause, u.Remedy = "the listener did not answer in time",
			"resume it if it is stopped, raise its ulimit -n if it is out of descriptors, or raise SDPNET_HANDSHAKE_TIMEOUT or Options.HandshakeTimeout"
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ETOOMANYREFS):
		u.Cause, u.Remedy = "out of file descriptors", "raise the limit with ulimit -n"
	case errors.Is(err, unix.ENOMEM):
		u.Cause, u.Remedy = "out of memory or address space", "raise the limit with ulimit -v, or sysctl vm.max_map_count"
	case errors.Is(err, unix.EFBIG):
		u.Cause, u.Remedy = "the file size limit is below a segment's size", "raise it with ulimit -f"
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES), errors.Is(err, unix.ENOSYS), errors.Is(err, unix.EAFNOSUPPORT):
		u.Remedy = "allow memfd_create, and Unix and netlink sockets, in the seccomp or security profile"
	}
	return u
}
