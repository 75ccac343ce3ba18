package anchor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// A listener has one of two names, so that its successor can have one before it
// has gone.
const listenerNames = 2

func listenerName(inode uint32, i int) string {
	return shm.RendezvousName(inode) + "/" + strconv.Itoa(i)
}

type descriptor int

func (d descriptor) Close() error { return unix.Close(int(d)) }

func takeListenerName(ns host.Namespace, inode uint32) (_ io.Closer, err error) {
	for i := range listenerNames {
		var fd int
		if fd, err = ns.TakeName(unix.SOCK_DGRAM, listenerName(inode, i)); err == nil {
			return descriptor(fd), nil
		}
	}
	return nil, shm.Explain(err)
}

func hasListenerName(ns host.Namespace, inode uint32) (has bool, err error) {
	for i := 0; i < listenerNames && !has && err == nil; i++ {
		has, err = ns.HasName(unix.SOCK_DGRAM, listenerName(inode, i))
	}
	return has, err
}

var errRedirected = &config.Unavailable{Cause: "the kernel has led the connection elsewhere than to the listener on that port, as NAT does"}

func (p *Plan) prepareSHM(socket syscall.RawConn) error {
	ns, to := host.NamespaceOf(socket), p.remote.Addr()
	if to.Is6() && to.IsLinkLocalUnicast() {
		return shm.ErrZone
	}
	listener, err := sightings.find(ns, p.remote)
	switch {
	case err != nil:
		return err
	case listener.kind == plainListener:
		return shm.ErrPlainListener
	// A socket that no Control has touched is like the one that reached the listener.
	case (p.controlled || !listener.reached.Load()) && host.Steered(socket):
		return config.ErrSteered
	case listener.kind == directListener:
		return p.suspect(unanchored{p.remote, listener.socket.Inode}, socket)
	}
	if err := p.mark(socket, markLocal); err != nil {
		return err
	}
	p.start = func(a stream.Anchor) (*stream.Stream, error) {
		way := &shmDialer{shmEnds{ns, host.AddrPort(a.LocalAddr()), p.remote, p.cfg}, socketOf(a)}
		cfg := Config{Settings: p.cfg, Dialed: true, Way: way, Check: way.check}
		if !listener.reached.Load() {
			if err := way.check(); err != nil {
				return nil, err
			}
			listener.reached.Store(true)
			cfg.Check = nil
		}
		return newStream(a, cfg), nil
	}
	return nil
}

// errNoListener is read only if the connection was made all the same.
var errNoListener = &config.Unavailable{
	Cause:  "the kernel reports no listener on the port",
	Remedy: "check for a NAT rule that leads elsewhere, and that the kernel has tcp_diag",
}

func socketOf(a stream.Anchor) syscall.RawConn {
	socket, _ := a.SyscallConn() // fails only for a nil connection
	return socket
}

// shmEnds is an anchor whose two ends are in one network namespace.
type shmEnds struct {
	ns            host.Namespace
	local, remote netip.AddrPort
	cfg           *config.Config
}

func (shmEnds) Transport() config.Transport { return config.SHM }

// peer asks the kernel for the socket at the anchor's other end.
func (e shmEnds) peer() (host.Socket, error) {
	peer, err := e.ns.FindConnected(e.remote, e.local)
	if errors.Is(err, unix.ENOENT) {
		return peer, fmt.Errorf("the peer's socket has gone: %w", ErrNever)
	}
	return peer, explainSHM(err)
}

// check returns why the anchor can never have a link, if the kernel knows of a reason.
func (e shmEnds) check() error {
	_, err := e.ns.FindConnected(e.remote, e.local)
	switch {
	case errors.Is(err, unix.ENOENT):
		return errRedirected
	case transient(err):
		return nil
	}
	return shm.Explain(err)
}

func explainSHM(err error) error {
	if errors.Is(err, host.ErrOtherNamespace) {
		return fmt.Errorf("%w: %w", err, ErrNever)
	}
	return shm.Explain(err)
}

// anchorName is where the acceptor waits for the dialer whose socket has that cookie.
func anchorName(cookie uint64) string { return "@sdpnet-anchor/" + strconv.FormatUint(cookie, 10) }

// An offer is the acceptor's first message there: offerMagic, a random name for its
// process, and a ticket. The dialer puts the ticket in its Hello, on the trunk that
// it has to that process. If it has none, it sends wantTrunk, and the socket becomes one.
const (
	offerMagic = "sdpa"
	offerLen   = len(offerMagic) + 16 + 16
	wantTrunk  = 't'

	// waitFor is how long one attempt waits for the peer.
	waitFor = 5 * time.Second
)

// peerProcess returns the process at the other end of a Unix socket.
func peerProcess(file *os.File) (cred *unix.Ucred, err error) {
	raw, _ := file.SyscallConn() // fails only for a nil file
	err = host.Control(raw, func(fd int) (err error) {
		cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return os.NewSyscallError("getsockopt", err)
	})
	return cred, err
}

// credentials is peerProcess for one that must be of the user who has the anchor's
// other end.
func credentials(file *os.File, peer host.Socket) (*unix.Ucred, error) {
	cred, err := peerProcess(file)
	switch {
	case err != nil:
		return nil, err
	case cred.Uid != peer.UID:
		return nil, &config.Unavailable{
			Cause: fmt.Sprintf("no proof of the peer: user %d offers shared memory, but user %d has the connection", cred.Uid, peer.UID),
			Err:   unix.EACCES,
		}
	}
	if one, err := host.NamesOneUser(peer.UID); one || err != nil {
		return cred, shm.Explain(err)
	}
	return nil, &config.Unavailable{
		Cause:  "no proof of the peer: its user is not mapped in this user namespace",
		Remedy: "map the peer's user into the namespace",
		Err:    unix.EACCES,
	}
}

var errFewDescriptors = &config.Unavailable{
	Cause:  "the process has few file descriptors left",
	Remedy: "raise the limit with ulimit -n",
	Err:    unix.EMFILE,
}

// adopt returns a socket as a file whose calls end with ctx. release closes it.
func adopt(ctx context.Context, fd int) (file *os.File, release func()) {
	file = os.NewFile(uintptr(fd), "sdpnet")
	stop := context.AfterFunc(ctx, func() { _ = file.SetDeadline(time.Unix(1, 0)) })
	return file, func() {
		stop()
		file.Close()
	}
}
