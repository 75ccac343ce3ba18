package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
)

var errWrongEcho = errors.New("the echo differs from the message: is the peer a benchmark server?")

// Echo is a connection whose messages come back.
type Echo struct {
	conn    net.Conn
	out, in []byte
	release func() bool
}

// DialEcho makes an Echo for messages of size bytes and tries it once. The
// connection is closed when ctx ends.
func DialEcho(ctx context.Context, dial Dial, size int) (*Echo, error) {
	c, err := dial(ctx)
	if err != nil {
		return nil, err
	}
	first := append(request{kindEcho, size}.append(nil), Message(size)...)
	e := &Echo{
		conn:    c,
		out:     bytes.Clone(first[requestLen:]),
		in:      make([]byte, size),
		release: context.AfterFunc(ctx, func() { c.Close() }),
	}
	if err := exchange(c, first, e.in); err != nil {
		e.Close()
		return nil, orCause(ctx, err)
	}
	return e, nil
}

// RoundTrip sends one message and checks its echo.
func (e *Echo) RoundTrip() error {
	e.out[0]++ // so that a stale echo shows
	return exchange(e.conn, e.out, e.in)
}

// Close closes the connection.
func (e *Echo) Close() {
	e.release()
	e.conn.Close()
}

// exchange writes out, and expects its tail back in in.
func exchange(c net.Conn, out, in []byte) error {
	if _, err := c.Write(out); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, in); err != nil {
		return fmt.Errorf("waiting for the echo: %w", err)
	}
	if !bytes.Equal(in, out[len(out)-len(in):]) {
		return errWrongEcho
	}
	return nil
}

// PingPong counts the round trips of all connections together.
func (l Load) PingPong(ctx context.Context) (Result, error) {
	return l.withEchoes(ctx, func(ops []Op) (Result, error) { return l.Rate(ctx, ops...) })
}

// RoundTrips times single round trips, which each connection makes at pace, or
// flat out if that is nil.
func (l Load) RoundTrips(ctx context.Context, pace Pace) (Result, error) {
	return l.withEchoes(ctx, func(ops []Op) (Result, error) { return l.Latency(ctx, pace, ops...) })
}

func (l Load) withEchoes(ctx context.Context, run func([]Op) (Result, error)) (Result, error) {
	ops := make([]Op, l.Conns)
	for i := range ops {
		e, err := DialEcho(ctx, l.Dial, l.Size)
		if err != nil {
			return Result{}, err
		}
		defer e.Close()
		ops[i] = e.RoundTrip
	}
	r, err := run(ops)
	return r, orCause(ctx, err)
}

// Visit returns an operation that dials, makes some round trips and closes. It
// may be called by several goroutines at once.
func (l Load) Visit(ctx context.Context, trips int) Op {
	out := append(request{kindEcho, l.Size}.append(nil), Message(l.Size)...)
	return func() error {
		c, err := l.Dial(ctx)
		if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { c.Close() })()
		in := make([]byte, l.Size)
		err = exchange(c, out, in)
		for n := 1; n < trips && err == nil; n++ {
			err = exchange(c, out[requestLen:], in)
		}
		return errors.Join(err, c.Close())
	}
}

// Churn counts the visits of Conns callers.
func (l Load) Churn(ctx context.Context) (Result, error) {
	return l.Rate(ctx, slices.Repeat([]Op{l.Visit(ctx, 1)}, l.Conns)...)
}
