package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const (
	relayBuffer = 256 << 10

	// handOver is how long a shared input may be silent after a peer has
	// finished, before the next peer gets its turn.
	handOver = time.Second
)

// A localError is a failure of standard input or output, which no later
// connection would get past.
type localError struct{ error }

func isLocal(err error) bool { return errors.As(err, new(localError)) }

// An input reads a file on a goroutine of its own, because such a read cannot
// be interrupted when a connection ends.
type input struct {
	start  func()
	chunks chan []byte // each is valid until the next is taken; closed at the end
	err    error       // set before chunks is closed; nil at a clean end
}

func newInput(r io.Reader) *input {
	in := &input{chunks: make(chan []byte)}
	in.start = sync.OnceFunc(func() { go in.read(r) })
	return in
}

func (in *input) read(r io.Reader) {
	defer close(in.chunks)
	buf, lent := make([]byte, relayBuffer), make([]byte, relayBuffer)
	for {
		n, err := r.Read(buf)
		if n > 0 {
			in.chunks <- buf[:n]
			buf, lent = lent, buf
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				in.err = localError{err}
			}
			return
		}
	}
}

// A relay joins connections, one at a time, to standard input and output.
type relay struct {
	input  *input // nil for none
	output *os.File
	idle   time.Duration // zero for no limit
	shared bool          // further connections will use the input and output

	sent, received atomic.Int64
}

// run relays c until both directions have ended, and closes it. After a
// failure on either side the peer sees a reset.
func (r *relay) run(c stream) error {
	r.sent.Store(0)
	r.received.Store(0)
	var (
		sendErr, receiveErr error
		sendDone            = make(chan struct{})
		receiveDone         = make(chan struct{})
		abandon             = make(chan struct{})
	)
	go func() {
		defer close(receiveDone)
		receiveErr = r.receive(c)
	}()
	go func() {
		defer close(sendDone)
		sendErr = r.send(c, receiveDone, abandon)
	}()

	status := newStatusLine()
	defer status.clear()
	watch := r.newWatch(status)
	defer watch.stop()
	var err error
	for sending, receiving := sendDone, receiveDone; err == nil && (sending != nil || receiving != nil); {
		select {
		case <-sending:
			// If the connection failed, what had arrived is still to be
			// delivered, and receive is about to end by itself.
			if sending = nil; isLocal(sendErr) {
				err = sendErr
			}
		case <-receiving:
			receiving, err = nil, receiveErr
		case now := <-watch.tick:
			err = watch.look(now)
		}
	}
	if err == nil {
		if err = sendErr; err == nil {
			return c.Close()
		}
	}
	reset(c)
	close(abandon)
	if r.shared && !isLocal(err) {
		<-sendDone
		<-receiveDone
	}
	return err
}

func (r *relay) send(c stream, peerDone, abandon <-chan struct{}) error {
	if r.input == nil {
		return c.CloseWrite()
	}
	r.input.start()
	if !r.shared {
		peerDone = nil
	}
	var silence <-chan time.Time
	for {
		select {
		case chunk, ok := <-r.input.chunks:
			if !ok && r.input.err != nil {
				return r.input.err
			}
			if !ok {
				return c.CloseWrite()
			}
			if _, err := c.Write(chunk); err != nil {
				return err
			}
			r.sent.Add(int64(len(chunk)))
			if silence != nil {
				silence = time.After(handOver)
			}
		case <-peerDone:
			peerDone, silence = nil, time.After(handOver)
		case <-silence:
			return c.CloseWrite()
		case <-abandon:
			return nil
		}
	}
}

func (r *relay) receive(c stream) error {
	buf := make([]byte, relayBuffer)
	for {
		n, err := c.Read(buf)
		if n > 0 {
			if _, err := r.output.Write(buf[:n]); err != nil {
				return localError{err}
			}
			r.received.Add(int64(n))
		}
		if errors.Is(err, io.EOF) && !r.shared {
			// Pass the half-close on to whoever reads our output.
			if err := r.output.Close(); err != nil {
				return localError{err}
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// A watch looks at a relay now and then, to time it out and show its progress.
type watch struct {
	*relay
	tick         <-chan time.Time // nil if there is nothing to do
	stop         func()
	status       *statusLine
	quietOutput  bool // received bytes do not go to a terminal
	start, moved time.Time
	total        int64
}

func (r *relay) newWatch(status *statusLine) *watch {
	w := &watch{relay: r, stop: func() {}, status: status, quietOutput: !isTerminal(r.output), start: time.Now()}
	w.moved = w.start
	if r.idle > 0 || status.enabled {
		period := 250 * time.Millisecond
		if r.idle > 0 {
			period = max(min(period, r.idle/8), time.Millisecond)
		}
		t := time.NewTicker(period)
		w.tick, w.stop = t.C, t.Stop
	}
	return w
}

func (w *watch) look(now time.Time) error {
	sent, received := w.sent.Load(), w.received.Load()
	if sent+received == w.total {
		if w.idle > 0 && now.Sub(w.moved) >= w.idle {
			return fmt.Errorf("timed out: nothing moved for %v", w.idle)
		}
		return nil
	}
	w.total, w.moved = sent+received, now
	// Keep out of the way of a conversation, and of short transfers.
	if elapsed := now.Sub(w.start); elapsed >= time.Second && w.total >= 1<<20 && (w.quietOutput || received == 0) {
		w.status.show(fmt.Sprintf("sent %s, received %s, %s", bench.Bytes.Format(float64(sent)),
			bench.Bytes.Format(float64(received)), bench.BytesPerSecond.Format(float64(w.total)/elapsed.Seconds())))
	} else {
		w.status.clear()
	}
	return nil
}
