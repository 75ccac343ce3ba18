package main

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

const (
	// handOver is how long a shared input may be silent after a peer has
	// finished, before the next peer gets its turn.
	handOver = time.Second

	// lastKeys is how long an input is given at least, after a peer has
	// finished, to show that it still has something to send.
	lastKeys = 100 * time.Millisecond

	// maxHold is the longest silence through which a receiver holds back its
	// half-close; see holdEnd.
	maxHold = time.Second
)

// A relay joins connections, one at a time, to standard input and output.
type relay struct {
	input     *input // nil for none
	output    output
	idle      time.Duration // -w; zero for no limit
	quit      time.Duration // -q
	listening bool
	shared    bool // further connections will use the input and output

	sent, received atomic.Int64
	storing        atomic.Bool // a write to the output is in progress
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
		peerEnded           = make(chan struct{}) // in good order, and all its bytes are stored
		abandon             = make(chan struct{})
		quiet               = make(chan struct{})
	)
	go func() {
		defer close(receiveDone)
		if receiveErr = r.receive(c); receiveErr == nil {
			close(peerEnded)
		}
	}()
	go func() {
		defer close(sendDone)
		sendErr = r.send(c, peerEnded, abandon)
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
			} else if sendErr == nil && r.quitsOnSilence() {
				go func() {
					if r.awaitSilence(r.quit, receiveDone, abandon) {
						close(quiet)
					}
				}()
			}
		case <-quiet:
			err := c.Close()
			<-receiveDone
			if isLocal(receiveErr) {
				return receiveErr
			}
			return err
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

// quitsOnSilence reports whether -q applies, now that the input has ended. A
// listener that had nothing to send is there to receive, and waits for the end.
func (r *relay) quitsOnSilence() bool {
	return r.quit != forever && r.input != nil && (!r.listening || r.sent.Load() > 0)
}

// awaitSilence waits until nothing has been received for d. It returns false if
// either channel is closed first.
func (r *relay) awaitSilence(d time.Duration, ended, abandon <-chan struct{}) bool {
	seen, since := r.received.Load(), time.Now()
	for {
		select {
		case <-ended:
			return false
		case <-abandon:
			return false
		case now := <-time.After(max(d/8, time.Millisecond)):
			if storing, n := r.storing.Load(), r.received.Load(); storing || n != seen {
				seen, since = n, now
			} else if now.Sub(since) >= d {
				return true
			}
		}
	}
}

// holdEnd delays the half-close of a side that only receives into storage,
// until it has stored everything. A sender that has seen our end and sent its
// own could no longer be reset if the disk filled. A silence ends the wait, as
// the peer may be waiting for our end.
//
// A listener holds it for RDMA too, to which a stream can no longer move once the
// server has half-closed without a byte.
func (r *relay) holdEnd(c stream, peerEnded, abandon <-chan struct{}) {
	info := sdpnet.InfoOf(c)
	willMove := r.listening && info.Transport == sdpnet.RDMA && info.Receiving == sdpnet.TCP
	if !r.output.storage && !willMove || r.sent.Load() > 0 {
		return
	}
	hold := maxHold
	if r.idle > 0 {
		hold = min(hold, r.idle/2)
	}
	r.awaitSilence(hold, peerEnded, abandon)
}

// inputGrace returns how long the input may be silent, now that the peer has
// finished, before it counts as ended. A peer that sent nothing may have
// half-closed only because it is there to receive.
func (r *relay) inputGrace() time.Duration {
	peerSent := r.received.Load() > 0
	switch {
	case r.quit != forever && r.listening && peerSent:
		return max(r.quit, lastKeys)
	case r.shared:
		return handOver
	case r.input.terminal && (peerSent || r.listening && r.output.storage):
		return lastKeys
	}
	return forever
}

func (r *relay) send(c stream, peerEnded, abandon <-chan struct{}) error {
	if r.input != nil {
		if err := r.copyInput(c, peerEnded, abandon); err != nil {
			return err
		}
	}
	r.holdEnd(c, peerEnded, abandon)
	select {
	case <-abandon:
		return nil
	default:
		return c.CloseWrite()
	}
}

func (r *relay) copyInput(c stream, peerEnded, abandon <-chan struct{}) error {
	r.input.start()
	for grace := forever; ; {
		var silence <-chan time.Time
		if grace != forever {
			silence = time.After(grace)
		}
		select {
		case chunk, ok := <-r.input.chunks:
			if !ok {
				return r.input.err
			}
			if _, err := c.Write(chunk); err != nil {
				return err
			}
			r.sent.Add(int64(len(chunk)))
		case <-peerEnded:
			peerEnded, grace = nil, r.inputGrace()
		case <-silence:
			return nil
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
			r.storing.Store(true)
			if _, err := r.output.Write(buf[:n]); err != nil {
				return localError{err}
			}
			r.received.Add(int64(n))
			r.storing.Store(false)
		}
		if errors.Is(err, io.EOF) && !r.shared {
			if err := r.output.end(); err != nil {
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
	w := &watch{relay: r, stop: func() {}, status: status, quietOutput: !r.output.terminal, start: time.Now()}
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
