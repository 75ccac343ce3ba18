package sdpgo

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/anchor"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/status"
)

type listener struct {
	settings
	addr      net.Addr
	announcer *anchor.Announcer
	record    status.ListenerRecord
	closed    atomic.Bool

	mu        sync.Mutex  // held to set accepting, and to suspend the announcer
	accepting atomic.Bool // the program has called Accept
}

func (s settings) Listen(socket *net.TCPConn) (Listener, error) {
	l := &listener{settings: s, addr: socket.LocalAddr()}
	err := s.cfg.ExcludedPort(host.AddrPort(l.addr).Port())
	if err == nil && poller.InBubble() {
		err = config.ErrInBubble
	}
	if err == nil {
		raw, _ := socket.SyscallConn() // fails only for a nil connection
		l.announcer, err = anchor.Announce(raw, s.cfg, nil)
	}
	if err != nil && s.onlyOurs {
		return nil, refusal(new(config.Missed(err)))
	} else if err != nil {
		s.cfg.Log.Debug("sdpnet: listening on TCP only", "address", l.addr, "reason", err)
		return nil, nil
	}
	serving, why := l.announcer.Serving()
	if serving == 0 && s.onlyOurs {
		l.announcer.Close()
		return nil, refusal(why)
	}
	for _, t := range config.FastOrder {
		if why[t] != nil && s.cfg.Allowed.Has(t) {
			s.cfg.Log.Debug("sdpnet: not serving a transport", "address", l.addr, "reason", t.String()+": "+why[t].Error())
		}
	}
	l.record.Describe = l.describe
	l.record.Add()
	s.cfg.Log.Debug("sdpnet: listening", "address", l.addr, "transports", l.describe().Transports)
	return l, nil
}

func (l *listener) describe() status.Listener {
	d := status.Listener{Addr: l.addr.String(), PassedOver: map[string]status.Reason{}}
	serving, why := l.announcer.Serving()
	for _, t := range config.FastOrder {
		if serving.Has(t) {
			d.Transports = append(d.Transports, t.String())
		} else if u, ok := errors.AsType[*config.Unavailable](why[t]); ok {
			d.PassedOver[t.String()] = status.Reason{Cause: u.Cause, Remedy: u.Remedy}
		} else {
			d.PassedOver[t.String()] = status.Reason{Cause: fmt.Sprint(why[t])}
		}
	}
	if !l.onlyOurs {
		d.Transports = append(d.Transports, config.TCP.String())
	}
	return d
}

// Share leaves the fast paths to the other processes, unless this one accepts too.
func (l *listener) Share() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.accepting.Load() {
		l.announcer.Suspend()
	}
}

func (l *listener) Accepting() {
	if !l.accepting.Load() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.announcer.Resume()
		l.accepting.Store(true)
	}
}

func (l *listener) Accepted(c *net.TCPConn) Conn {
	if l.closed.Load() {
		return conn{misses: new(config.Misses)}
	}
	s, misses := l.announcer.Accepted(c)
	if misses == nil {
		return nil
	}
	if s == nil && l.onlyOurs {
		_ = c.SetLinger(0) // otherwise the peer gets an end of file, and not a reset
		return nil
	}
	made := newConn(c, s, misses)
	if l.cfg.Log.Enabled(context.Background(), slog.LevelDebug) {
		l.cfg.Log.Debug("sdpnet: accepted", "address", l.addr, "remote", c.RemoteAddr(), "transport", config.Transport(made.Chosen()))
	}
	return made
}

func (l *listener) Close() {
	if !l.closed.Swap(true) {
		l.announcer.Close()
		l.record.Remove()
	}
}
