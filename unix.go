package sdpnet

import (
	"context"
	"errors"
	"net"

	"github.com/sdpnet/sdpnet/cm"
)

// unnamed is the address of a Unix socket that was never bound.
func unnamed() *net.UnixAddr { return &net.UnixAddr{Net: "unix", Name: "@"} }

// unix dials a socket file, over shared memory if the listener offers it.
func (d *dial) unix(ctx context.Context, path string) (net.Conn, error) {
	d.Fallback = true
	m := misses{SHM: d.excluded(SHM)}
	if m[SHM] == nil {
		made, plain, err := cm.DialUnix(ctx, d.plain(), path, &d.Config)
		if err == nil {
			s := &connState{network: "unix", local: unnamed(), remote: &net.UnixAddr{Net: "unix", Name: path}}
			return s.wrap(made), nil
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
	s, err := lc.Options.resolve(1<<SHM | 1<<TCP)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "unix", Err: err}
	}
	s.Fallback = true
	if err = s.excluded(SHM); err == nil {
		m := newMerger(lc, s, "unix", &net.UnixAddr{Net: "unix", Name: path})
		var l *cm.UnixListener
		if l, err = cm.ListenUnix(ctx, lc.plain(), path, &s.Config, (*backlog)(m)); err == nil {
			m.plain, m.claim = l, l.Claim
			m.serving = 1 << SHM
			m.plainMisses.Store(&misses{SHM: errPlainPeer})
			return m.start(), nil
		}
		if _, ok := errors.AsType[*net.OpError](err); ok {
			return nil, err
		}
	}
	s.Log.Debug("sdpnet: listening without shared memory", "address", path, "reason", err)
	return lc.plain().Listen(ctx, "unix", path)
}
