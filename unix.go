package sdpnet

import (
	"context"
	"errors"
	"net"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

// unnamed is the address of a Unix socket that was never bound.
func unnamed() *net.UnixAddr { return &net.UnixAddr{Net: "unix", Name: "@"} }

// unix dials a socket file, over shared memory if the listener offers it.
func (d *dial) unix(ctx context.Context, path string) (net.Conn, error) {
	d.cfg.Fallback = true
	m := config.Misses{SHM: d.cfg.Excluded(config.SHM)}
	if m[SHM] == nil {
		made, plain, err := cm.DialUnix(ctx, d.plain(), path, d.cfg)
		if err == nil {
			return newUnixConn(made, unnamed(), &net.UnixAddr{Net: "unix", Name: path}), nil
		}
		if m[SHM] = err; plain != nil {
			return fellBack(plain, nil, m)
		}
		if op, ok := err.(*net.OpError); ok { //nolint:errorlint // the dial's own
			return nil, op
		}
	}
	c, err := d.plain().DialContext(ctx, "unix", path)
	return fellBack(c, err, m)
}

// listenUnix listens on a socket file, for plain clients and for shared memory.
func (lc *ListenConfig) listenUnix(ctx context.Context, path string) (net.Listener, error) {
	cfg, err := lc.Options.resolve(1<<SHM | 1<<TCP)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "unix", Err: err}
	}
	cfg.Fallback = true
	if err = cfg.Excluded(config.SHM); err == nil {
		s := lc.newListenerState(cfg, "unix")
		var l *cm.UnixListener
		if l, err = cm.ListenUnix(ctx, lc.plain(), path, cfg, s.queue); err == nil {
			s.record.Describe = func() status.Listener {
				return status.Listener{Addr: path, Transports: []string{config.SHM.String(), "unix"}, Queued: s.queue.Len()}
			}
			s.record.Add()
			cfg.Log.Debug("sdpnet: listening", "address", path, "transports", s.record.Describe().Transports)
			return s.start(l, &net.UnixAddr{Net: "unix", Name: path}), nil
		}
		if _, ok := errors.AsType[*net.OpError](err); ok {
			return nil, err
		}
	}
	cfg.Log.Debug("sdpnet: listening without shared memory", "address", path, "reason", err)
	return lc.plain().Listen(ctx, "unix", path)
}
