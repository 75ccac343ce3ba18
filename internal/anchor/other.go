//go:build !linux

package anchor

import (
	"context"
	"io"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/stream"
)

var errNotLinux = &setup.Unavailable{Cause: "the fast paths need Linux", Remedy: `use the "tcp" network`}

type unanchored struct{}

func (*Plan) prepare(context.Context, setup.Transport, syscall.RawConn) error { return errNotLinux }

func (*Plan) tryDirectory(syscall.RawConn) {}

// Failed does nothing.
func (*Plan) Failed() {}

// OnlyDirect returns false.
func (p *Plan) OnlyDirect(context.Context, stream.Anchor) bool { return p.unanchored != nil }

// Announcer does not exist off Linux.
type Announcer struct{}

// Announce fails.
func Announce(syscall.RawConn, *setup.Config, func(*Announcer, setup.Transport) (io.Closer, error)) (*Announcer, error) {
	return nil, errNotLinux
}

// These are never called, as there is no Announcer.

func (*Announcer) Bound() host.Bound                                      { return host.Bound{} }
func (*Announcer) Accepted(stream.Anchor) (*stream.Stream, *setup.Misses) { return nil, nil }
func (*Announcer) Serving() (setup.TransportSet, *setup.Misses)           { return 0, nil }
func (*Announcer) Suspend()                                               {}
func (*Announcer) Resume()                                                {}
func (*Announcer) Close()                                                 {}
