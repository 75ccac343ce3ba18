package stream

import (
	"errors"
	"io"
	"os"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// A RawRead is offered up to offerLen bytes, and twice as many each time that it takes
// none of them, as when it peeks until a whole message is there.
const offerLen = 32 << 10

var errLongPeek = errors.New("the callback of RawConn.Read waits for more bytes than its substitute socket holds; take some, or raise net.core.wmem_max")

// An outcome is what a caller of RawRead made of an offer.
type outcome struct {
	shown, taken int    // bytes
	tookError    bool   // that came in their place
	written      []byte // to the descriptor
	shutRead     bool
	shutWrite    bool
	onlyRead     bool // it called syscall.Read and nothing else, as a Tap has seen
	done         bool // what it returned
}

// RawRead is syscall.RawConn's Read. While the anchor's next bytes may not be the
// stream's, f is given a substitute: a socket that holds those that are.
func (s *Stream) RawRead(f func(fd uintptr) bool) error {
	s.rmu.Lock()
	defer s.unlockReading()
	if s.serveRawRead(f) {
		return nil
	}
	// left is how many bytes f has been shown without taking them, or -1 before its first call.
	for left, pause := -1, time.Duration(0); ; {
		from, err := s.locate(left == 0)
		switch {
		case errors.Is(err, io.EOF), err == nil && from == source{}:
			err = s.rawReadAnchor(f, err != nil)
		case err == nil && from.leg != nil && left == 0 && s.tookFromLink(from.leg.Await()) != nil:
			continue // the next try meets the deadline, if that was it
		case err == nil, errors.Is(err, errWouldBlock):
			var shown int
			if shown, err = s.offerNext(from, left, f); shown == left && left > 0 || errors.Is(err, errNoSubstitute) {
				// Neither path tells of bytes that come behind unread ones.
				pause, err = min(2*pause+time.Millisecond/8, shortPatience), errAgain
				time.Sleep(pause)
			}
			left = shown
		}
		if !errors.Is(err, errAgain) {
			return err
		}
	}
}

// rawReadAnchor is for an anchor that gives only the stream's bytes, or has ended.
func (s *Stream) rawReadAnchor(f func(fd uintptr) bool, ended bool) error {
	s.mu.Lock()
	raw, failure := s.lendDescriptor(), s.failure
	if ended = ended || failure != nil && s.socket.waiting() == 0; ended && (failure != nil || s.machine.Broken) {
		s.mu.Unlock()
		if done, err := s.offerEnd(failure, f); done || err != nil {
			return err
		}
		f = func(uintptr) bool { return false } // only a deadline or Close ends its wait
	} else {
		s.mu.Unlock()
	}
	err := bare(raw.Read(f))
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return s.timedOut(&s.reading, s.anchor.SetReadDeadline)
	} else if err == nil {
		s.tookFromAnchor(0)
	}
	return err
}

// offerEnd shows f an error that the kernel no longer holds, or else the end of file.
func (s *Stream) offerEnd(failure error, f func(fd uintptr) bool) (done bool, err error) {
	o, err := offerLast(failure != nil, f)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		return true, s.reportOr(io.EOF)
	} else if o.tookError {
		_ = s.reportOr(nil)
	}
	return o.done, nil
}

// offerNext calls f if there is more to show than it has left. It returns how much f has
// left now, and errAgain unless f is done.
func (s *Stream) offerNext(from source, left int, f func(fd uintptr) bool) (int, error) {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	buf, n := scratch[:], 0
	switch untaken := max(left, s.in.untaken); {
	case untaken > 0:
		if 2*untaken > len(buf) {
			buf = make([]byte, 2*untaken)
		}
		n = s.peekAcrossRuns(buf)
	case from.leg != nil:
		n = from.leg.Peek(scratch[:offerLen])
	case from.count > 0:
		n = s.socket.peek(scratch[:min(from.count, offerLen)])
	}
	if n <= left {
		return left, errAgain
	}
	o, err := offer(buf[:n], f)
	if err != nil {
		return left, err
	}
	s.dropOffered(o.taken)
	s.follow(o, f)
	s.in.untaken = 0
	if o.taken == 0 {
		s.in.untaken = o.shown
	}
	switch {
	case o.done:
		return 0, nil
	case o.taken > 0 && o.taken < n:
		return -1, errAgain
	case o.shown < n:
		return 0, errLongPeek
	}
	return n - o.taken, errAgain
}

// follow does to the stream what f has done to a substitute, other than reading.
func (s *Stream) follow(o outcome, f func(fd uintptr) bool) {
	if o.onlyRead {
		s.in.onlyReads = codeOf(f)
		return
	}
	s.in.onlyReads = 0
	if len(o.written) > 0 {
		_, _ = s.Write(o.written) // as on TCP, the next call meets a failure
	}
	if o.shutWrite {
		_ = s.CloseWrite()
	}
	if o.shutRead {
		_ = s.CloseRead()
	}
}

// peekAcrossRuns copies all the bytes whose order is known, for a caller that peeks until
// a whole message is there.
func (s *Stream) peekAcrossRuns(p []byte) int {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	s.mu.Lock()
	defer s.mu.Unlock()
	anchor := scratch[:]
	if need := len(p) + s.machine.In.Repeats; need > len(anchor) {
		anchor = make([]byte, min(need, s.socket.waiting()))
	}
	anchor = anchor[:s.socket.peek(anchor)]
	s.takeNews()
	in := s.machine.In
	n := copy(p, anchor[:min(in.Before, len(anchor))])
	if n < in.Before || in.Phase == move.AtGap {
		return n
	}
	if in.Phase == move.InRun || in.Phase == move.RunOver {
		n += s.leg.Peek(p[n:])
	}
	if in.Phase == move.InRun || in.Unsure {
		return n
	}
	return n + copy(p[n:], anchor[min(in.Before+in.Repeats, len(anchor)):])
}

// dropOffered drops the stream's next n bytes, from where they were when we peeked.
func (s *Stream) dropOffered(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for n > 0 {
		k, in := 0, s.machine.In
		if in.Before > 0 {
			k = s.socket.discard(min(n, in.Before))
			s.countFromAnchor(k)
		} else if k = s.discardFromLink(n); k == 0 {
			s.tidy(false)
			k = s.socket.discard(n)
			s.countFromAnchor(k)
		}
		if n -= k; k == 0 {
			return // the connection has been reset
		}
	}
}

func (s *Stream) discardFromLink(limit int) int {
	if phase := s.machine.In.Phase; phase != move.InRun && phase != move.RunOver {
		return 0
	}
	s.feed(move.TookLink, 0)
	return s.leg.Discard(limit)
}
