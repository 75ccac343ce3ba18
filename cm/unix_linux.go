package cm

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// The two ends of a Unix socket recognise each other by their socket names,
// which each can see before a byte is sent, whatever their namespaces. The
// listener spells its path with listenerMark, which names the same file. The
// dialer binds an abstract name that starts with dialerMark. If both marks are
// there, the socket becomes a trunk for one connection. So every dial passes
// the file's permissions, and a plain peer is sent nothing.
const (
	listenerMark = ".//.///./"
	dialerMark   = "@sdpnet-dialer/"

	maxUnixPath = 107
)

var errPlainUnix = &config.Unavailable{
	Cause:  "the listener does not offer shared memory",
	Remedy: "check that the server uses sdpnet, with Options.UpgradeUnix",
}

// DialUnix connects to a Unix socket file. If the listener offers shared
// memory, it returns a Conn. If not, it returns the plain connection and the
// reason. With neither, the caller should dial again without it.
func DialUnix(ctx context.Context, d *net.Dialer, path string, cfg *config.Config) (Conn, *net.UnixConn, error) {
	if d.LocalAddr != nil {
		return Conn{}, nil, &config.Unavailable{Cause: "a shared-memory connection cannot have a LocalAddr", Remedy: "leave it nil"}
	}
	marked := *d
	marked.LocalAddr = &net.UnixAddr{Net: "unix", Name: dialerMark + rand.Text()}
	c, err := marked.DialContext(ctx, "unix", path)
	if op, ok := errors.AsType[*net.OpError](err); ok {
		op.Source = nil
		return Conn{}, nil, op
	} else if err != nil {
		return Conn{}, nil, err
	}
	plain := c.(*net.UnixConn)
	if !strings.Contains(plain.RemoteAddr().String(), listenerMark) {
		return Conn{}, plain, errPlainUnix
	}
	socket, err := detach(plain)
	if err != nil {
		return Conn{}, nil, shm.Explain(err)
	}
	deadline, _ := ctx.Deadline()
	t := new(trunk)
	t.Dialer, _, err = shm.Connect(ctx, socket, shm.Route{}, cfg.Patience(deadline))
	if err != nil {
		return Conn{}, nil, shm.Explain(err)
	}
	defer t.Retire()
	stream, _, err := t.openDirect(ctx, 0, cfg.Patience(deadline), cfg)
	if err != nil {
		return Conn{}, nil, shm.Explain(err)
	}
	return Conn{Stream: stream}, nil, nil
}

// detach closes c and returns its socket.
func detach(c *net.UnixConn) (*host.UnixConn, error) {
	defer c.Close()
	fd, err := host.Duplicate(c)
	if err != nil {
		return nil, err
	}
	return host.NewUnixConn(fd), nil
}

// UnixListener is a Unix listener that serves shared memory too, through its queue.
type UnixListener struct {
	*net.UnixListener
	server *shmServer
}

// ListenUnix listens on a socket file in a way that DialUnix recognises. An
// error that is not a *net.OpError says that the name cannot be served so.
func ListenUnix(ctx context.Context, lc *net.ListenConfig, path string, cfg *config.Config, q *Queue) (*UnixListener, error) {
	dir, file := filepath.Split(path)
	spelled := dir + listenerMark + file
	switch {
	case file == "" || path[0] == '@' || path[0] == 0:
		return nil, &config.Unavailable{Cause: "only a socket file is upgraded to shared memory", Remedy: "listen on a path"}
	case len(spelled) > maxUnixPath:
		return nil, &config.Unavailable{Cause: "the socket's path is too long to upgrade", Remedy: "use one of 98 bytes or fewer"}
	}
	marking := *lc
	if lc.Control != nil {
		marking.Control = func(network, _ string, c syscall.RawConn) error { return lc.Control(network, path, c) }
	}
	plain, err := marking.Listen(ctx, "unix", spelled)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			op.Addr = &net.UnixAddr{Net: "unix", Name: path}
		}
		return nil, err
	}
	l := &UnixListener{plain.(*net.UnixListener), newSHMServer(cfg, q)}
	l.server.admit = func(uint32, shm.Route) (shm.Acceptor, config.Refusal) { return &unixAcceptor{server: l.server}, 0 }
	q.claim = l.claim
	return l, nil
}

// claim reports whether c, just accepted, asks for shared memory. If so, it is
// no longer the caller's.
func (l *UnixListener) claim(c net.Conn) bool {
	if a, ok := c.RemoteAddr().(*net.UnixAddr); !ok || a == nil || !strings.HasPrefix(a.Name, dialerMark) {
		return false
	}
	if host.ClosesStuck() {
		c.Close()
	} else if socket, err := detach(c.(*net.UnixConn)); err == nil {
		l.server.welcome(socket)
	}
	return true
}

// Close closes the listener, and leaves its connections alone.
func (l *UnixListener) Close() error {
	l.server.close()
	return l.UnixListener.Close()
}

// unixAcceptor lets one connection through a trunk, as the kernel has checked
// the file's permissions for one.
type unixAcceptor struct {
	server *shmServer
	used   atomic.Bool
}

func (a *unixAcceptor) Open(l *shm.Link, hello []byte) config.Refusal {
	if a.used.Swap(true) {
		return config.RefusedLimit
	}
	return a.server.open(l, hello, netip.AddrPort{}, netip.AddrPort{}, nil)
}

func (*unixAcceptor) Closed(uint16) {}
