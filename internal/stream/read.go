package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/sdp"
)

// inbound is what the receiving direction has beside the machine. All but the atomics
// is under mu.
type inbound struct {
	read    atomic.Uint64 // by the program, from the anchor
	dropped uint64        // from the anchor, as not the program's
	heard   atomic.Bool   // the program has read since it last wrote

	untaken   int     // under rmu: the bytes of the last offer to RawRead, if it took none
	onlyReads uintptr // under rmu: the callback of RawRead that a Tap may serve

	receiver receiver // the socket's

	// These are locate's, under rmu, so that it makes no garbage.
	lookOnce   func(uintptr) bool
	mayWait    bool
	found      source
	foundError error

	runAt  uint64 // the anchor's offset at which the peer's run began
	had    uint64 // the link's bytes, up to the end of that run
	marker marker

	peeksCounted, peekedAhead bool // see watchTaking

	partialSince time.Time // the anchor has had what may be the start of a header
	blocked      bool      // a Read waits on the anchor, for more than its bytes
	forgone      bool      // a raw reader has dropped bytes that its program may have been shown
	shut         bool      // by CloseRead
	peerShut     bool      // the peer's FIN is known to be no sign of its death
}

// offset is the place on the anchor of its next byte.
func (in *inbound) offset() uint64 { return in.read.Load() + in.dropped }

// Read is net.Conn's.
func (s *Stream) Read(p []byte) (n int, err error) {
	s.rmu.Lock()
	switch leg := s.readFrom.Load(); {
	case len(p) == 0:
		err = s.closedError()
	case leg != nil:
		if n, err = leg.Read(p); n == 0 && !errors.Is(err, os.ErrDeadlineExceeded) {
			n, err = s.read(p, 0, errAgain)
		}
	case s.linkless.Load():
		// A new goroutine's first stack has room for this call, but not from further down.
		n, err = s.anchor.Read(p)
		n, err = s.read(p, n, s.tookPlainly(n, err))
	default:
		n, err = s.read(p, 0, errAgain)
	}
	s.unlockReading()
	return n, err
}

func (s *Stream) unlockReading() {
	s.rmu.Unlock()
	if s.remote && !s.in.heard.Load() {
		s.in.heard.Store(true)
	}
	if s.untidy.Load() {
		s.onChange()
	}
}

// read goes on from a first try that has given n and err.
func (s *Stream) read(p []byte, n int, err error) (int, error) {
	for errors.Is(err, errAgain) {
		var from source
		if from, err = s.locate(true); err == nil {
			n, err = s.readSource(from, p)
		}
	}
	if errors.Is(err, io.EOF) {
		return 0, s.endError()
	}
	return n, err
}

// A source is where the stream's next bytes are.
type source struct {
	leg *sdp.Leg

	// Without a leg, these many wait on the anchor. Zero means whatever that gives.
	count int
}

func (s *Stream) readSource(from source, p []byte) (n int, err error) {
	switch {
	case from.leg != nil:
		n, err = from.leg.Read(p)
		return n, s.tookFromLink(err)
	case from.count > 0:
		n, err = s.socket.receive(p[:min(len(p), from.count)])
		if errors.Is(err, errWouldBlock) {
			err = errAgain // the program has read them through the descriptor
		}
	default:
		n, err = s.anchor.Read(p)
	}
	return n, s.tookPlainly(n, err)
}

// tookPlainly follows a read of the anchor that ended with err, and returns the stream's error.
func (s *Stream) tookPlainly(n int, err error) error {
	if n > 0 {
		s.tookFromAnchor(n)
	}
	if err = bare(err); errors.Is(err, os.ErrDeadlineExceeded) {
		return s.timedOut(&s.reading, s.anchor.SetReadDeadline)
	}
	if !anchorFailed(err) {
		return err
	}
	s.anchorGave(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closeCaused(err) {
		return net.ErrClosed
	}
	return err
}

// tookFromLink follows a call of the Leg that ended with err, and returns the stream's error.
func (s *Stream) tookFromLink(err error) error {
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.feed(move.TookLink, 0)
	} else if !errors.Is(err, os.ErrDeadlineExceeded) {
		return errAgain
	}
	return err
}

func (s *Stream) tookFromAnchor(n int) {
	s.exposure.habit.anchorCalls.Add(1)
	if s.linkless.Load() {
		s.in.read.Add(uint64(n))
		s.config.Pairing.Traffic(n)
		return
	}
	s.mu.Lock()
	s.countFromAnchor(n)
	wanted := s.wantsLink()
	s.mu.Unlock()
	if wanted {
		s.config.Pairing.Traffic(n)
	}
}

// countFromAnchor is for a caller that holds mu.
func (s *Stream) countFromAnchor(n int) {
	s.in.read.Add(uint64(n))
	s.feed(move.TookAnchor, n)
	if s.leg != nil {
		s.leg.ReadElsewhere(n)
	}
}

// errAwaitAnswer holds up even a Read that would not wait for bytes.
var errAwaitAnswer = errors.New("stream: the next bytes are changing their path")

// locate finds the next bytes. It waits for those on the anchor, but leaves it to the
// caller to wait on a link or on a plain anchor. The caller holds rmu.
func (s *Stream) locate(wait bool) (source, error) {
	if s.linkless.Load() {
		return source{}, nil
	}
	in := &s.in
	in.mayWait = wait
	if in.lookOnce == nil {
		in.lookOnce = s.lookOnce
	}
	for {
		if s.socket.Read(in.lookOnce) == nil {
			return in.found, in.foundError
		}
		if err := s.timedOut(&s.reading, s.anchor.SetReadDeadline); !errors.Is(err, errAgain) {
			return source{}, err
		}
	}
}

// lookOnce is one try of locate. It reports whether that is over.
func (s *Stream) lookOnce(uintptr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	in := &s.in
	in.blocked = false
	in.found, in.foundError = s.look()
	in.blocked = errors.Is(in.foundError, errAwaitAnswer) || in.mayWait && errors.Is(in.foundError, errWouldBlock)
	return !in.blocked
}

func (s *Stream) look() (source, error) {
	s.stopCountingPeeks()
	task, seen := s.tidy(true)
	if s.invite() {
		task, seen = s.tidy(true)
	}
	m := s.machine
	switch {
	case m.Life != move.Open:
		return source{}, s.interrupted(&s.reading)
	case task == move.AwaitAnswer:
		return source{}, errAwaitAnswer
	case task == move.ReadLink && (s.unread > 0 || !s.in.shut):
		return source{leg: s.leg}, nil
	case m.In.Plain() && !m.Broken:
		return source{}, nil
	case task == move.ReadAnchor && seen.count > 0 && m.In.Before > 0:
		return source{count: min(seen.count, m.In.Before)}, nil
	case task == move.ReadAnchor && seen.count > 0:
		return source{count: seen.count}, nil
	case m.Broken || seen.ended || s.in.shut:
		return source{}, io.EOF
	}
	return source{}, errWouldBlock
}

// deathWait is how long a FIN may come ahead of the news that its sender has died.
const deathWait = 50 * time.Millisecond

// endError is what a Read gives at the end of the anchor. If the peer has died with our
// bytes unread on shared memory, that is a reset.
func (s *Stream) endError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaitReader(deathWait, func() bool {
		return s.machine.Link != move.Live || s.remote || s.in.peerShut || s.in.shut || s.leg.Backlog() == 0
	})
	s.in.peerShut = true
	return s.reportOr(io.EOF)
}
