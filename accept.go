package sdpnet

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/status"
)

// listener is the user's handle. Nothing else refers to it, so that the garbage
// collector can close it.
type listener struct {
	*listenerState
	cleanup runtime.Cleanup
}

// listenerState is the part of a listener that outlives it.
type listenerState struct {
	cfg     *config.Config
	config  ListenConfig
	network string
	addr    net.Addr

	socket fileSocket
	queue  *cm.Queue
	paths  *cm.Listener          // nil on a Unix socket
	record status.ListenerRecord // of a Unix socket
}

type fileSocket interface {
	cm.Socket
	File() (*os.File, error)
}

func (lc *ListenConfig) newListenerState(cfg *config.Config, network string) *listenerState {
	s := &listenerState{cfg: cfg, config: *lc, network: network, queue: cm.NewQueue()}
	s.queue.DirectOnly = !cfg.Fallback
	if lc.Backlog > 0 {
		s.queue.Backlog = lc.Backlog
	}
	return s
}

// start returns the user's handle, which owns socket.
func (s *listenerState) start(socket fileSocket, addr net.Addr) net.Listener {
	s.socket, s.addr = socket, addr
	s.queue.Start(socket)
	l := &listener{listenerState: s}
	l.cleanup = runtime.AddCleanup(l, func(s *listenerState) { go func() { _ = s.close() }() }, s)
	return l
}

func (s *listenerState) close() error {
	err := s.queue.Close()
	if s.paths != nil {
		s.paths.Close()
	}
	s.record.Remove()
	return err
}

func (l *listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := err.(*net.OpError); ok { //nolint:errorlint // the socket's own, which has our address
		err = inner.Err
	}
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

func (l *listener) Accept() (net.Conn, error) {
	if l.paths != nil {
		l.paths.Accepting()
	}
	for {
		item, err := l.queue.Next()
		if err != nil {
			return nil, l.opError("accept", err)
		}
		if c := l.wrap(item); c != nil {
			if l.cfg.Log.Enabled(context.Background(), slog.LevelDebug) {
				l.cfg.Log.Debug("sdpnet: accepted", "address", l.addr, "remote", c.RemoteAddr(), "transport", TransportOf(c))
			}
			runtime.KeepAlive(l)
			return c, nil
		}
	}
}

var plainUnixMisses = config.Misses{SHM: config.ErrPlainPeer}

// wrap returns the connection for the program, or nil if there is none.
func (s *listenerState) wrap(item cm.Item) net.Conn {
	switch tcp, _ := item.Plain.(*net.TCPConn); {
	case item.Plain == nil:
		return s.wrapDirect(item.Direct)
	case tcp == nil:
		remember(item.Plain, &plainUnixMisses)
	default:
		anchored, misses := s.paths.Accepted(tcp)
		if misses == nil {
			tcp.Close()
			return nil
		}
		if anchored != nil {
			return newAnchoredConn(tcp, anchored, s.network, misses[SHM])
		}
		remember(tcp, misses)
	}
	return item.Plain
}

func (s *listenerState) wrapDirect(made cm.Conn) net.Conn {
	if s.paths == nil {
		return newUnixConn(made, s.addr, unnamed())
	}
	if s.addr.(*net.TCPAddr).AddrPort().Addr() == netip.IPv6Unspecified() {
		made.Local, made.Remote = mapped(made.Local), mapped(made.Remote)
	}
	c := newConn(made, s.network)
	if made.RDMA {
		_, why := s.paths.Serving()
		c.shmMiss = cmp.Or(why[SHM], error(config.ErrPlainPeer))
	}
	c.startKeepAlive(s.config.KeepAlive, s.config.KeepAliveConfig)
	return c
}

// mapped gives an IPv4 address the form that a dual-stack socket reports.
func mapped(a netip.AddrPort) netip.AddrPort {
	if !a.Addr().Is4() {
		return a
	}
	return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
}

func (l *listener) Close() error {
	l.cleanup.Stop()
	return l.opError("close", l.close())
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(l)
	return l.queue.SetDeadline(t)
}

func (l *listener) File() (*os.File, error) {
	defer runtime.KeepAlive(l)
	f, err := l.socket.File()
	if err != nil {
		return nil, err
	}
	if f, err = host.NonBlockingFile(f); err != nil {
		return nil, l.opError("file", err)
	}
	if l.paths != nil {
		l.paths.Share()
	}
	return f, nil
}
