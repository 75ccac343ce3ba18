package bench

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// withStreams makes the connections of a one-way workload, and closes them when
// run returns or ctx ends.
func (l Load) withStreams(ctx context.Context, k kind, run func([]net.Conn) (Result, error)) (Result, error) {
	conns := make([]net.Conn, l.Conns)
	for i := range conns {
		c, err := l.Dial(ctx)
		if err != nil {
			return Result{}, err
		}
		defer c.Close()
		defer context.AfterFunc(ctx, func() { c.Close() })()
		if _, err := c.Write(request{k, l.Size}.append(nil)); err != nil {
			return Result{}, orCause(ctx, err)
		}
		conns[i] = c
	}
	r, err := run(conns)
	return r, orCause(ctx, err)
}

// Download counts the messages that arrive from a server that writes flat out.
func (l Load) Download(ctx context.Context) (Result, error) {
	return l.withStreams(ctx, kindSource, func(conns []net.Conn) (Result, error) {
		var ops []Op
		for _, c := range conns {
			r, msg := bufio.NewReaderSize(c, sinkBuffer), make([]byte, l.Size)
			ops = append(ops, func() error {
				if _, err := io.ReadFull(r, msg); err != nil {
					return fmt.Errorf("waiting for the server to send: %w", err)
				}
				if msg[l.Size-1] != patternAt(l.Size-1) {
					return errors.New("the server sent a wrong message")
				}
				return nil
			})
		}
		return l.Rate(ctx, ops...)
	})
}

// Upload writes flat out, and counts the messages that the server confirms. It
// warms up only if the window has Ready, so that without it the oldest servers
// can take part.
func (l Load) Upload(ctx context.Context) (Result, error) {
	return l.withStreams(ctx, kindSink, func(conns []net.Conn) (Result, error) {
		uploads := make([]upload, len(conns))
		for i, c := range conns {
			uploads[i] = upload{conn: c, msg: Message(l.Size)}
			if l.Memory != nil {
				uploads[i].msg = append(l.Memory(l.Size)[:0], uploads[i].msg...)
			}
		}
		if l.Ready != nil {
			if _, err := writeAll(ctx, uploads, l.warmUp, (*upload).askForCount); err != nil {
				return Result{}, err
			}
		}
		call(l.Opened)
		defer call(l.Closed)
		return writeAll(ctx, uploads, func(ctx context.Context) { sleep(ctx, l.Length) }, (*upload).finish)
	})
}

// Delivery returns an operation that dials, writes count messages, waits until the
// server has confirmed them, and closes.
func (l Load) Delivery(ctx context.Context, count int) Op {
	msg := Message(l.Size)
	first := append(request{kindSink, l.Size}.append(nil), msg...)
	return func() error {
		c, err := l.Dial(ctx)
		if err != nil {
			return err
		}
		defer c.Close()
		_, err = c.Write(first)
		for n := 1; n < count && err == nil; n++ {
			_, err = c.Write(msg)
		}
		if err != nil {
			return err
		}
		return (&upload{conn: c, msg: msg, sent: int64(count)}).confirm((*upload).finish)
	}
}

// writeAll writes on every connection until wait returns. Then end makes each
// sink report, and the time runs until all have.
func writeAll(ctx context.Context, uploads []upload, wait func(context.Context), end func(*upload) error) (Result, error) {
	var (
		stop    atomic.Bool
		total   atomic.Int64
		writers sync.WaitGroup
		start   = time.Now()
	)
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	for i := range uploads {
		writers.Go(func() {
			n, err := uploads[i].writeUntil(&stop, end)
			if total.Add(n); err != nil {
				fail(err)
			}
		})
	}
	wait(ctx)
	stop.Store(true)
	writers.Wait()
	return Result{Ops: total.Load(), Elapsed: time.Since(start)}, context.Cause(ctx)
}

// An upload is a connection to a sink.
type upload struct {
	conn net.Conn
	msg  []byte
	sent int64 // messages, since the connection was made
}

func (u *upload) writeUntil(stop *atomic.Bool, end func(*upload) error) (n int64, err error) {
	for ; n == 0 || !stop.Load(); n++ {
		if _, err := u.conn.Write(u.msg); err != nil {
			return 0, err
		}
	}
	u.sent += n
	return n, u.confirm(end)
}

// confirm has end make the sink report, and checks its count.
func (u *upload) confirm(end func(*upload) error) error {
	if err := end(u); err != nil {
		return err
	}
	var got int64
	if err := binary.Read(u.conn, binary.BigEndian, &got); err != nil {
		return fmt.Errorf("waiting for the sink's count: %w", err)
	}
	if want := u.sent * int64(len(u.msg)); got != want {
		return fmt.Errorf("the sink read %d bytes of %d", got, want)
	}
	return nil
}

func (u *upload) askForCount() error {
	marked := bytes.Clone(u.msg)
	marked[len(marked)-1] ^= 0xff
	u.sent++
	_, err := u.conn.Write(marked)
	return err
}

func (u *upload) finish() error {
	half, ok := u.conn.(interface{ CloseWrite() error })
	if !ok {
		return fmt.Errorf("a %T cannot half-close", u.conn)
	}
	return half.CloseWrite()
}
