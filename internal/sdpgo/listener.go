package sdpgo

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
)

type listener struct {
	settings
	*cm.Listener
	closed atomic.Bool
}

func (s settings) Listen(socket *net.TCPConn) (Listener, error) {
	raw, _ := socket.SyscallConn() // fails only for a nil connection
	l, why := cm.Listen(cm.ListenConfig{Settings: s.cfg, Socket: raw, Addr: socket.LocalAddr(), NoTCP: s.onlyOurs})
	switch {
	case why == nil:
		return &listener{settings: s, Listener: l}, nil
	case s.onlyOurs:
		return nil, refusal(why)
	}
	return nil, nil
}

func (l *listener) Accepted(c *net.TCPConn) Conn {
	if l.closed.Load() {
		return conn{misses: new(config.Misses)}
	}
	s, misses := l.Listener.Accepted(c)
	if misses == nil {
		return nil
	}
	if s == nil && l.onlyOurs {
		_ = c.SetLinger(0) // otherwise the peer gets an end of file, and not a reset
		return nil
	}
	made := newConn(c, s, misses)
	if l.cfg.Log.Enabled(context.Background(), slog.LevelDebug) {
		l.cfg.Log.Debug("sdpnet: accepted", "address", l.Addr, "remote", c.RemoteAddr(), "transport", config.Transport(made.Chosen()))
	}
	return made
}

func (l *listener) Close() {
	if !l.closed.Swap(true) {
		l.Listener.Close()
	}
}
