package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// checkOwner returns nil if user, who offers shared memory, is the one who has the TCP socket.
func checkOwner(user uint32, socket host.Socket) error {
	if user != socket.UID {
		return &config.Unavailable{
			Cause:  fmt.Sprintf("no proof of the peer: user %d offers shared memory, but user %d has the TCP socket", user, socket.UID),
			Remedy: "have the peer make its socket as the user that it runs as",
			Err:    unix.EACCES,
		}
	}
	if one, err := host.NamesOneUser(user); one || err != nil {
		return shm.Explain(err)
	}
	return &config.Unavailable{
		Cause:  "no proof of the peer: its user is not mapped in this user namespace",
		Remedy: "map the peer's user into the namespace",
		Err:    unix.EACCES,
	}
}

// callOwner connects to a listener's rendezvous socket, if that is the same user's.
func callOwner(ns host.Namespace, listener host.Socket) (*host.UnixConn, error) {
	c, err := ns.DialUnix(shm.RendezvousName(listener.Inode))
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil, shm.ErrPlainListener
	case errors.Is(err, unix.EAGAIN):
		return nil, config.RefusedBacklog
	case err != nil:
		return nil, err
	}
	cred, err := c.Peer()
	if err == nil {
		err = checkOwner(cred.Uid, listener)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// errNoListener is not ECONNREFUSED, which only a TCP connect can establish.
var errNoListener = &config.Unavailable{
	Cause:  "the kernel reports no listener on the port",
	Remedy: "check that the server runs, that no NAT rule leads elsewhere, and that the kernel has tcp_diag",
	Err:    config.ErrNoListener,
}

// explainLookup is for a failure to ask the kernel about a socket.
func explainLookup(err error) error {
	if err == nil || isShortage(err) || errors.Is(err, host.ErrOtherNamespace) {
		return shm.Explain(err)
	}
	return &config.Unavailable{
		Cause:  "the kernel gives no socket diagnostics",
		Remedy: "check that the sandbox allows netlink sockets; under SELinux: setsebool -P virt_sandbox_use_netlink on",
		Err:    err,
	}
}

// isShortage reports whether err may pass by itself.
func isShortage(err error) bool {
	for _, passing := range [...]error{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, host.ErrClosesStuck} {
		if errors.Is(err, passing) {
			return true
		}
	}
	return false
}

func isLocal(ns host.Namespace, a netip.Addr) bool {
	if a.IsLoopback() {
		return true
	}
	r, err := ns.RouteTo(a)
	return err == nil && r.Local
}

// A localPlace is the network namespace of both ends of an anchor. The dialer waits at an
// abstract name, and the kernel says who has the other end.
type localPlace struct {
	ns            host.Namespace
	local, remote netip.AddrPort
}

var (
	errRedirected  = &config.Unavailable{Cause: "the kernel has led the connection elsewhere than to the listener on that port, as NAT does"}
	errNotAccepted = fmt.Errorf("no process has the connection's other end: %w", errNotYet)
)

func (p localPlace) realm() realm { return realm{ns: p.ns} }

func (p localPlace) listen(id anchorID) (*host.UnixListener, spot, error) {
	l, err := p.ns.ListenUnix(localName(id))
	return l, spot{}, err
}

func (p localPlace) call(id anchorID) (*host.UnixConn, spot, error) {
	c, err := p.ns.DialUnix(localName(id))
	return c, spot{}, err
}

func localName(id anchorID) string { return "@sdpnet-anchor/" + id.String() }

func (p localPlace) vouch(user uint32) error {
	peer, err := p.peer()
	switch {
	case err != nil:
		return err
	case peer.Inode == 0:
		return errNotAccepted
	}
	return checkOwner(user, peer)
}

func (p localPlace) peer() (host.Socket, error) {
	peer, err := p.ns.FindConnected(p.remote, p.local)
	if errors.Is(err, os.ErrNotExist) {
		return peer, errRedirected
	}
	return peer, explainLookup(err)
}

// check returns why the anchor can never have a link, if the kernel knows of a reason.
func (p localPlace) check() error {
	if _, err := p.peer(); !isShortage(err) {
		return err
	}
	return nil
}
