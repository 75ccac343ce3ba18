// Package sdpgo is the library as package net calls it in a program that sdpgo has
// built. There, this package and all that it imports are a private copy, whose
// "net" is a copy too, without the hooks. cmd/sdpgo/_net holds the callers.
//
// Its types are interfaces, which name all that package net may ask of the library.
package sdpgo

import (
	"context"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// Settings are those of one dial or listener.
type Settings interface {
	// Dial takes the arguments of a net.Dialer's ControlContext, and whether the
	// program has one of its own.
	Dial(ctx context.Context, network, address string, socket syscall.RawConn, controlled bool) Dial

	// Listen takes a listening socket, in the form of a connection. It returns nil
	// for a plain listener.
	Listen(socket *net.TCPConn) (Listener, error)
}

// Dial is a socket that is about to connect.
type Dial interface {
	Failed()

	// Connected fails if the settings forbid a plain connection and this is one.
	Connected(ctx context.Context, c *net.TCPConn) (Conn, error)
}

// Listener is a listening socket that dialers can know for ours.
type Listener interface {
	// Accepting comes before each wait for a connection.
	Accepting()

	// Accepted returns nil for a connection that the caller must close, and not hand out.
	Accepted(c *net.TCPConn) Conn

	// Share comes before the program gets a copy of the socket.
	Share()

	// Close leaves the socket open. What is accepted afterwards is plain.
	Close()
}

// Conn is what the library knows of a connection.
type Conn interface {
	// Stream returns nil for a plain connection. A stream owns its socket.
	Stream() Stream
}

// Stream is a stream.Stream, with the methods of the socket that it stands in for.
type Stream interface {
	io.ReadWriteCloser
	Writev(buffers *[][]byte) (int64, error)

	// FillFrom leaves the rest of r to the caller unless it has handled all.
	FillFrom(r io.Reader) (n int64, handled bool, err error)

	CloseRead() error
	CloseWrite() error
	SetDeadline(t time.Time) error
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	SetLinger(seconds int) error

	RawControl(f func(fd uintptr)) error
	RawRead(f func(fd uintptr) bool) error
	RawWrite(f func(fd uintptr) bool) error
	Detach() error
}

// Taps are for the hooks in package syscall.
var Taps = &stream.Taps

// Join lets a program that also imports the library count as one process: see package status.
func Join(guest any) (host any) { return status.Join(guest) }

// SettingsFor returns nil if the call that has ctx is to be left alone.
func SettingsFor(ctx context.Context) (Settings, error) { return resolve(ctx) }
