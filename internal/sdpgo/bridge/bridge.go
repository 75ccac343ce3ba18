// Package bridge is for a program that both imports the library and is built by
// sdpgo. It has two copies of the library, perhaps of different versions: its own,
// and the one in package net. They share no named type, so they talk through
// methods that the hooks add to package net's syscall.RawConn, and through the
// unnamed types below. Neither may change.
package bridge

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

type exemptKey = struct{ SdpgoExempt struct{} }

// Exempt returns a context whose dials and listeners the hooks leave alone.
func Exempt(ctx context.Context) context.Context {
	return context.WithValue(ctx, exemptKey{}, true) //nolint:staticcheck // both copies must be able to name the key
}

// IsExempt reports whether ctx comes from Exempt.
func IsExempt(ctx context.Context) bool { return ctx.Value(exemptKey{}) != nil }

// Release makes the hooks leave a listener alone from now on.
func Release(l *net.TCPListener) {
	raw, _ := l.SyscallConn() // a nil listener has no hooks
	if hooks, ok := raw.(interface{ SdpgoRelease() }); ok {
		hooks.SdpgoRelease()
	}
}

// Conn is the hooks' knowledge of a connection.
type Conn interface {
	// HasStream reports whether the connection's bytes may be elsewhere than on its socket.
	HasStream() bool

	// Chosen is a config.Transport.
	Chosen() uint8

	Report() Report
}

// ConnOf returns nil unless c has passed the hooks.
func ConnOf(c syscall.Conn) Conn {
	raw, _ := c.SyscallConn() // a nil connection has no hooks
	hooks, ok := raw.(interface{ SdpgoConn() any })
	if !ok {
		return nil
	}
	known, _ := hooks.SdpgoConn().(Conn)
	return known
}

// Report describes a connection.
type Report = struct {
	// Status is a wireStream, in JSON.
	Status []byte

	// Misses is a config.Misses. One with only Err is no config.Unavailable.
	Misses [3]struct {
		Cause, Remedy string
		Err           error
	}
}

// wireStream is a status.Stream in the form that both copies know.
type wireStream struct {
	Chosen, Offered, Sending, Receiving uint8

	Adapter  string
	Moves    []wireMove
	Paths    [config.Transports]status.PathBytes
	Counters status.Counters
}

type wireMove struct {
	Time  time.Time
	To    uint8
	Cause string
}

// NewReport makes a Report. The stream's Why must be among the misses.
func NewReport(s status.Stream, misses config.Misses) (r Report) {
	w := wireStream{uint8(s.Chosen), uint8(s.Offered), uint8(s.Sending), uint8(s.Receiving), s.Adapter, nil, s.Paths, s.Counters}
	for _, m := range s.Moves {
		w.Moves = append(w.Moves, wireMove{m.Time, uint8(m.To), m.Cause})
	}
	r.Status, _ = json.Marshal(w) // it holds only numbers, strings and times
	for t, err := range misses {
		if u, ok := errors.AsType[*config.Unavailable](err); ok {
			r.Misses[t] = *u
		} else {
			r.Misses[t].Err = err
		}
	}
	return r
}

// ReadReport undoes NewReport.
func ReadReport(r Report) (s status.Stream, misses config.Misses) {
	for t, miss := range r.Misses {
		if misses[t] = miss.Err; miss.Cause != "" {
			misses[t] = new(config.Unavailable(miss))
		}
	}
	var w wireStream
	_ = json.Unmarshal(r.Status, &w) // a field that another version has changed stays zero
	s = status.Stream{
		Chosen: config.Transport(w.Chosen), Offered: config.Transport(w.Offered), Why: misses[w.Offered], Adapter: w.Adapter,
		Traffic: status.Traffic{Sending: config.Transport(w.Sending), Receiving: config.Transport(w.Receiving), Paths: w.Paths, Counters: w.Counters},
	}
	for _, m := range w.Moves {
		s.Moves = append(s.Moves, status.Move{Time: m.Time, To: config.Transport(m.To), Cause: m.Cause})
	}
	return s, misses
}
