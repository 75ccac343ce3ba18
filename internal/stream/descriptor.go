package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
)

const (
	// A RawRead is offered up to offerLen bytes, and up to maxOffer if it keeps
	// asking for more without taking any.
	offerLen = 32 << 10
	maxOffer = 128 << 10

	// detachWait is how long Detach waits for the peer to leave the link.
	detachWait = 5 * time.Second
)

// RawControl calls f with the anchor's descriptor. If f writes to it or shuts it
// down, the sending direction follows it there.
func (s *Stream) RawControl(f func(fd uintptr)) error {
	if s.closed.Load() {
		return net.ErrClosed
	}
	s.exposed.Store(true)
	if err := s.user.Control(f); err != nil {
		return bare(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leg
	if s.writeShut || l == nil && s.stopped {
		return nil
	}
	onLink := l != nil && l.moved && l.cause == nil
	switch at, err := s.offsets(); {
	case err != nil:
	case at.Ended && onLink && l.remote:
		s.shutWrite()
	case at.Ended:
		if s.anchorShut = true; l != nil && (onLink || !l.moved) {
			s.endDirection(l)
		}
	case !onLink || at.Written == l.offset:
	case l.remote:
		// The bytes have taken the place where the link's would be sent again.
		s.breakOff(errWrittenInControl)
		l.carrier.Cut(errPinned)
		dissolve(s.raw)
	default:
		s.pinSending()
	}
	return nil
}

var errWrittenInControl = errors.New("bytes were written inside RawConn.Control while the stream was on RDMA; use RawConn.Write")

// pinSending keeps the sending direction on the anchor from now on. The caller
// holds mu.
func (s *Stream) pinSending() {
	s.stopPairing()
	switch l := s.leg; {
	case l == nil:
		s.history.why = &config.Unavailable{Cause: errPinned.Error()}
	case l.remote:
		s.recall(l, errPinned)
	default:
		s.quit(l, errPinned)
		s.review()
	}
}

// RawWrite is syscall.RawConn's Write. It moves the sending direction down for good.
func (s *Stream) RawWrite(f func(fd uintptr) bool) error {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	s.exposed.Store(true)
	s.mu.Lock()
	if !s.closed.Load() {
		s.pinSending()
	}
	s.mu.Unlock()
	s.turn.Lock()
	defer s.turn.Unlock()
	if err := s.interrupted(&s.writing); err != nil {
		return err
	}
	o := &s.out
	if o.link != nil {
		s.leaveLink(o.link)
	}
	if o.shut.Load() {
		s.tend() // a FIN may have been waiting for the greeting
	}
	for {
		var err error
		if len(o.owed) > 0 {
			_, err = s.writeAnchor(nil)
		} else if err = bare(s.user.Write(f)); errors.Is(err, os.ErrDeadlineExceeded) {
			if err = s.timedOut(&s.writing, s.anchor.SetWriteDeadline); o.shut.Load() {
				s.tend() // the FIN that CloseWrite is waiting to send, which ends f's wait
			}
		}
		if !errors.Is(err, errAgain) {
			return err
		}
	}
}

// An outcome is what a caller of RawRead made of an offer.
type outcome struct {
	taken     int  // bytes
	tookError bool // that came behind them
	done      bool // what it returned
}

// RawRead is syscall.RawConn's Read. While the anchor's next bytes may not be the
// stream's, f is given a substitute: a socket that holds those that are.
func (s *Stream) RawRead(f func(fd uintptr) bool) error {
	s.rmu.Lock()
	defer s.rmu.Unlock()
	defer s.in.publish()
	for wait := false; ; {
		if err := s.interrupted(&s.reading); err != nil {
			return err
		}
		if s.anchorIsStream() {
			if err := s.rawReadAnchor(f); !errors.Is(err, errAgain) {
				return err
			}
			wait = false
			continue
		}
		end := s.prepareOffer(wait)
		if errors.Is(end, os.ErrDeadlineExceeded) || errors.Is(end, net.ErrClosed) {
			return end
		}
		o, err := offer(s.in.ready, end, f)
		if end != nil && !errors.Is(end, io.EOF) && !o.tookError {
			s.hold(end)
		}
		if s.consumeReady(o.taken); o.done || err != nil {
			return err
		}
		if end != nil || len(s.in.ready) >= maxOffer {
			// Nothing new can come for f, so only a deadline or Close ends its wait.
			err = bare(s.raw.Read(func(uintptr) bool { return false }))
			if errors.Is(err, os.ErrDeadlineExceeded) {
				_ = s.timedOut(&s.reading, s.anchor.SetReadDeadline)
			}
		}
		wait = true
	}
}

// anchorIsStream reports whether the socket holds just what the stream does.
func (s *Stream) anchorIsStream() bool {
	in := &s.in
	if s.guarded.Load() || in.link != nil || in.resuming != nil || in.ended || len(in.ready)+len(in.ahead) > 0 {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure.unreported == nil && !s.failure.broken.Load()
}

func (s *Stream) rawReadAnchor(f func(fd uintptr) bool) error {
	s.exposed.Store(true)
	guarded := false
	err := bare(s.user.Read(func(fd uintptr) bool {
		s.gate.Lock()
		defer s.gate.Unlock()
		guarded = s.guarded.Load()
		return guarded || f(fd)
	}))
	switch {
	case guarded:
		return errAgain
	case errors.Is(err, os.ErrDeadlineExceeded):
		return s.timedOut(&s.reading, s.anchor.SetReadDeadline)
	case err == nil:
		s.noteTraffic(0)
	}
	return err
}

// prepareOffer adds to in.ready what has arrived, and with wait set waits until
// that is something. It returns the stream's end, if that is what comes next.
func (s *Stream) prepareOffer(wait bool) error {
	in := &s.in
	if len(in.ready) > 0 && !wait || len(in.ready) >= maxOffer {
		return nil
	}
	var err error
	if wait {
		var first [256]byte // so that an idle stream holds no large buffer
		var n int
		n, err = s.read(first[:], true)
		if in.ready = append(in.ready, first[:n]...); err == nil && n < len(first) {
			return nil
		}
	}
	if err == nil {
		scratch := scratchPool.Get().(*scratchBuffer)
		defer scratchPool.Put(scratch)
		var n int
		n, err = s.read(scratch[:offerLen], false)
		in.ready = append(in.ready, scratch[:n]...)
	}
	if errors.Is(err, errWouldBlock) {
		return nil
	}
	return err
}

// The reasons why the descriptor cannot stand for the stream.
var (
	errUnreadInLink = errors.New("bytes that came by the fast path are unread, and the socket cannot give them; read them first")
	errPeerStays    = errors.New("the peer has not left the fast path in time; it may be stopped")
	errStreamBroken = errors.New("the connection has failed, and the socket would not show that")
)

// Detach moves both directions down for good, so that the anchor alone is the
// rest of the stream. If that cannot be, it says why, and the stream still works.
func (s *Stream) Detach() error {
	if s.closed.Load() {
		return net.ErrClosed
	}
	s.catchUp()
	if err := s.config.Pairing.Settle(); err != nil {
		return err
	}
	start := time.Now()
	for pause, first := firstKnock, true; ; pause, first = min(2*pause, lastRiskyTick), false {
		done, err := s.leaveForGood(first)
		switch {
		case err != nil:
			return err
		case done:
			s.detached.Store(true)
			return nil
		case time.Since(start) > detachWait:
			return errPeerStays
		}
		time.Sleep(pause)
		s.catchUp()
	}
}

// leaveForGood takes a step of Detach.
func (s *Stream) leaveForGood(first bool) (done bool, err error) {
	s.mu.Lock()
	s.review()
	l := s.leg
	switch {
	case s.closed.Load():
		err = net.ErrClosed
	case s.failure.broken.Load(), s.failure.unreported != nil:
		err = errStreamBroken
	case l != nil && !l.inDone && l.carrier.State().Unread, first && s.in.held.Load() > 0:
		err = errUnreadInLink
	case l != nil:
		s.stopPairing()
		s.recall(l, errPinned)
	default:
		s.pinSending()
	}
	done = s.leg == nil
	mayOwe := (l != nil || s.history.links > 0) && s.config.Pairing.Transport().Remote()
	s.mu.Unlock()
	if err != nil {
		return false, err
	}
	s.exposed.Store(true)
	if s.linger.set.Load() || mayOwe {
		if !s.turn.TryLock() {
			return false, nil
		}
		defer s.turn.Unlock()
		s.tend()
		done = done && len(s.out.owed) == 0
	}
	if done && s.in.held.Load() > 0 {
		return false, errUnreadInLink
	}
	return done, nil
}
