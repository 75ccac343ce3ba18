package sdpgo

import (
	"context"
	"log/slog"
	"net"
	"syscall"

	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

type dial struct {
	settings
	*cm.Plan
}

func (s settings) Dial(ctx context.Context, network, address string, socket syscall.RawConn, controlled bool) Dial {
	remote, err := cm.Candidate(network, address)
	if err != nil {
		return nil // package net will refuse it too
	}
	return dial{s, cm.Prepare(ctx, socket, controlled, remote, s.cfg)}
}

func (d dial) Connected(ctx context.Context, c *net.TCPConn) (Conn, error) {
	s, misses := d.Dialed(c)
	if s == nil && d.onlyOurs {
		return nil, refusal(&misses)
	}
	if s == nil {
		status.Fallbacks.Add(1)
	}
	made := newConn(c, s, &misses)
	if d.cfg.Log.Enabled(ctx, slog.LevelDebug) {
		args := []any{"address", c.RemoteAddr(), "transport", config.Transport(made.Chosen())}
		for _, t := range config.FastOrder {
			if misses[t] != nil {
				args = append(args, "not_"+t.String(), misses[t].Error())
			}
		}
		d.cfg.Log.Debug("sdpnet: dialed", args...)
	}
	return made, nil
}
