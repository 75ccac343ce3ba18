package main

import (
	"context"
	"errors"
	"io"
	"sync"
	"syscall"
	"time"
)

const (
	joinBuffer = 64 << 10

	// lastWords is how long the bytes that a side sent before it failed may
	// take to reach the other, which is then reset.
	lastWords = time.Second

	// writeSettles is how long a Write is given to return after a reset.
	writeSettles = 250 * time.Millisecond
)

var joinBuffers = sync.Pool{New: func() any { return new([joinBuffer]byte) }}

// A side is one of two joined connections.
//
// TCP reports a reset once, to whichever call comes first. If that is a Write,
// Read sees a plain end, and passing that on would hide the reset. So a side
// keeps the outcome of its writes for its reader to consult.
type side struct {
	conn     stream
	writing  chan struct{} // holds a token during a Write; guards writeErr
	writeErr error
}

func (s *side) write(b []byte) error {
	s.writing <- struct{}{}
	defer func() { <-s.writing }()
	_, s.writeErr = s.conn.Write(b)
	return s.writeErr
}

// hiddenReset returns the error that a Write took, after Read has seen the end.
// EPIPE is none: it means that the peer had closed in good order.
func (s *side) hiddenReset() error {
	select {
	case s.writing <- struct{}{}:
		defer func() { <-s.writing }()
		if errors.Is(s.writeErr, syscall.EPIPE) {
			return nil
		}
		return s.writeErr
	case <-time.After(writeSettles):
		return nil // it waits for a live peer to read
	}
}

// An outcome says how one direction ended.
type outcome struct {
	err     error
	writing bool // the destination failed, not the source
}

func (s *side) copyTo(dst *side) outcome {
	buf := joinBuffers.Get().(*[joinBuffer]byte)
	defer joinBuffers.Put(buf)
	for {
		n, err := s.conn.Read(buf[:])
		if n > 0 {
			if err := dst.write(buf[:n]); err != nil {
				return outcome{err, true}
			}
		}
		if errors.Is(err, io.EOF) {
			if err = s.hiddenReset(); err == nil {
				return outcome{dst.conn.CloseWrite(), true}
			}
		}
		if err != nil {
			return outcome{err, false}
		}
	}
}

// join copies between a and b until both directions have ended, and closes
// them. If either fails, or ctx ends, it resets both.
func join(ctx context.Context, a, b stream) error {
	x := &side{conn: a, writing: make(chan struct{}, 1)}
	y := &side{conn: b, writing: make(chan struct{}, 1)}
	ended := make(chan outcome, 2)
	var copying sync.WaitGroup
	defer copying.Wait()
	copying.Go(func() { ended <- x.copyTo(y) })
	copying.Go(func() { ended <- y.copyTo(x) })

	var (
		err    error
		giveUp <-chan time.Time
	)
wait:
	for range 2 {
		select {
		case o := <-ended:
			if o.err == nil {
				continue
			}
			if err == nil {
				err = o.err
			}
			if !o.writing {
				break wait
			}
			giveUp = time.After(lastWords)
		case <-giveUp:
		case <-ctx.Done():
			err = ctx.Err()
			break wait
		}
	}
	if err == nil {
		return errors.Join(a.Close(), b.Close())
	}
	reset(a)
	reset(b)
	return err
}
