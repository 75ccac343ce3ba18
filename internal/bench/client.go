package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// A Dial makes a connection to a [Server].
type Dial func(context.Context) (net.Conn, error)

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

// PingPong returns the round trips a second of conns connections together.
func PingPong(ctx context.Context, dial Dial, conns, size int, d time.Duration) (float64, error) {
	ops := make([]Op, conns)
	for i := range ops {
		e, err := DialEcho(ctx, dial, size)
		if err != nil {
			return 0, err
		}
		defer e.Close()
		ops[i] = e.RoundTrip
	}
	return Rate(ctx, d, ops...)
}

// RoundTrips returns the times of single round trips on one connection.
func RoundTrips(ctx context.Context, dial Dial, size int, d time.Duration) (*Histogram, error) {
	e, err := DialEcho(ctx, dial, size)
	if err != nil {
		return nil, err
	}
	defer e.Close()
	h, err := Latency(d, e.RoundTrip)
	return h, orCause(ctx, err)
}

// Churn returns how many times a second it can dial, make one round trip and
// close. It is for trusted servers: a silent one holds it up past ctx.
func Churn(ctx context.Context, dial Dial, size int, d time.Duration) (float64, error) {
	out := append(request{kindEcho, size}.append(nil), Message(size)...)
	in := make([]byte, size)
	return Rate(ctx, d, func() error {
		c, err := dial(ctx)
		if err != nil {
			return err
		}
		return errors.Join(exchange(c, out, in), c.Close())
	})
}

// Stream writes messages of size bytes one way for about d, and returns how
// many a second were delivered.
func Stream(ctx context.Context, dial Dial, size int, d time.Duration) (float64, error) {
	c, err := dial(ctx)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { c.Close() })()
	rate, err := stream(c, size, d)
	return rate, orCause(ctx, err)
}

func stream(c net.Conn, size int, d time.Duration) (float64, error) {
	half, ok := c.(interface{ CloseWrite() error })
	if !ok {
		return 0, fmt.Errorf("a %T cannot half-close", c)
	}
	if _, err := c.Write(request{kindSink, size}.append(nil)); err != nil {
		return 0, err
	}
	var (
		msg   = Message(size)
		stop  atomic.Bool
		sent  uint64
		start = time.Now()
	)
	defer time.AfterFunc(d, func() { stop.Store(true) }).Stop()
	for ; sent == 0 || !stop.Load(); sent++ {
		if _, err := c.Write(msg); err != nil {
			return 0, err
		}
	}
	if err := half.CloseWrite(); err != nil {
		return 0, err
	}
	var count [8]byte
	if _, err := io.ReadFull(c, count[:]); err != nil {
		return 0, fmt.Errorf("waiting for the sink's count: %w", err)
	}
	elapsed := time.Since(start)
	if got, want := binary.BigEndian.Uint64(count[:]), sent*uint64(size); got != want {
		return 0, fmt.Errorf("the sink read %d bytes of %d", got, want)
	}
	return float64(sent) / elapsed.Seconds(), nil
}

// orCause replaces the error of a connection that was closed because ctx ended.
func orCause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
