package sdpnet

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/accept"
	"github.com/sdpnet/sdpnet/internal/anchor"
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
	record  status.ListenerRecord

	socket    fileSocket
	queue     *accept.Queue
	announcer *anchor.Announcer // nil on a Unix socket
	suspended atomic.Bool       // the announcer is, until the first Accept
}

type fileSocket interface {
	accept.Socket
	File() (*os.File, error)
}

func (lc *ListenConfig) newListenerState(cfg *config.Config, network string, socket fileSocket) *listenerState {
	s := &listenerState{cfg: cfg, config: *lc, network: network, socket: socket, queue: accept.NewQueue()}
	if socket != nil {
		s.addr = socket.Addr()
	}
	if s.queue.DirectOnly = !cfg.Fallback; lc.Backlog > 0 {
		s.queue.Backlog = lc.Backlog
	}
	return s
}

// announce starts the fast paths that it can. It fails if that leaves nothing to serve.
func (s *listenerState) announce(tcp *net.TCPListener) error {
	socket, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	s.announcer, err = anchor.Announce(socket, s.cfg, func(a *anchor.Announcer, t config.Transport) (io.Closer, error) {
		if t == config.SHM {
			return cm.ListenSHM(socket, s.cfg, s.queue)
		}
		return cm.ListenRDMA(a.Bound().Addr, a.Bound().V6Only, s.cfg, answering{s.queue, a})
	})
	if err != nil {
		return err
	}
	serving, why := s.announcer.Serving()
	if !s.cfg.Fallback && serving == 0 {
		s.announcer.Close()
		return listMisses(why, s.cfg.Offered)
	}
	for _, e := range listMisses(why, s.cfg.Allowed) {
		s.cfg.Log.Debug("sdpnet: not serving a transport", "address", s.addr, "reason", e.Error())
	}
	return nil
}

// answering is a queue whose RDMA port also answers the dialers of anchored connections.
type answering struct {
	cm.Queue
	*anchor.Announcer
}

func (s *listenerState) start() net.Listener {
	s.queue.Start(s.socket)
	s.record.Describe = s.describe
	s.record.Add()
	s.cfg.Log.Debug("sdpnet: listening", "network", s.network, "address", s.addr, "transports", s.describe().Transports)
	l := &listener{listenerState: s}
	l.cleanup = runtime.AddCleanup(l, func(s *listenerState) { go func() { _ = s.close() }() }, s)
	return l
}

func (s *listenerState) describe() status.Listener {
	d, serving := status.Listener{Addr: s.addr.String(), Queued: s.queue.Len()}, config.TransportSet(1<<SHM)
	if s.announcer != nil {
		var why *config.Misses
		serving, why = s.announcer.Serving()
		d.PassedOver = map[string]status.Reason{}
		for _, e := range listMisses(why, config.FastTransports&^serving) {
			d.PassedOver[e.Transport.String()] = status.Reason{Cause: e.Cause, Remedy: e.Remedy}
		}
	}
	for _, t := range config.FastOrder {
		if serving.Has(t) {
			d.Transports = append(d.Transports, t.String())
		}
	}
	if s.cfg.Fallback {
		d.Transports = append(d.Transports, s.addr.Network())
	}
	return d
}

func (s *listenerState) close() error {
	err := s.queue.Close()
	if s.announcer != nil {
		s.announcer.Close()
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
	if l.suspended.Load() && l.suspended.Swap(false) {
		l.announcer.Resume()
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
func (s *listenerState) wrap(item accept.Item) net.Conn {
	switch tcp, _ := item.Plain.(*net.TCPConn); {
	case item.Plain == nil:
		return s.wrapDirect(item.Direct)
	case tcp == nil:
		remember(item.Plain, &plainUnixMisses)
	default:
		anchored, misses := s.announcer.Accepted(tcp)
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
	if s.announcer == nil {
		return newUnixConn(made, s.addr, unnamed())
	}
	if s.addr.(*net.TCPAddr).AddrPort().Addr() == netip.IPv6Unspecified() {
		made.Local, made.Remote = mapped(made.Local), mapped(made.Remote)
	}
	c := newConn(made, s.network)
	if made.RDMA {
		_, why := s.announcer.Serving()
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
	if l.announcer == nil {
		return f, nil
	}
	if l.cfg.Fallback && l.queue.Share() {
		l.announcer.Suspend()
		if l.suspended.Store(true); !l.queue.Share() {
			l.announcer.Resume() // the first Accept has come meanwhile
		}
	}
	return f, nil
}
