//go:build !linux

package anchor

import (
	"context"
	"io"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/stream"
)

var errNotLinux = &config.Unavailable{Cause: "the fast paths need Linux", Remedy: `use the "tcp" network`}

type unanchored struct{}

func (*Plan) prepare(context.Context, config.Transport, syscall.RawConn) error { return errNotLinux }

func (*Plan) tryDirectory(syscall.RawConn) {}

// Failed does nothing.
func (*Plan) Failed() {}

// OnlyDirect returns false.
func (p *Plan) OnlyDirect(context.Context, stream.Anchor) bool { return p.unanchored != nil }

// Announcer does not exist off Linux.
type Announcer struct{}

// Announce fails.
func Announce(syscall.RawConn, *config.Config, func(*Announcer, config.Transport) (io.Closer, error)) (*Announcer, error) {
	return nil, errNotLinux
}

// These are never called, as there is no Announcer.

func (*Announcer) Bound() host.Bound                                       { return host.Bound{} }
func (*Announcer) Accepted(stream.Anchor) (*stream.Stream, *config.Misses) { return nil, nil }
func (*Announcer) Serving() (config.TransportSet, *config.Misses)          { return 0, nil }
func (*Announcer) Suspend()                                                {}
func (*Announcer) Resume()                                                 {}
func (*Announcer) Close()                                                  {}
