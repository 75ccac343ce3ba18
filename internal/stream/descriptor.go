package stream

import (
	"errors"
	"math"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// detachWait is how long Detach waits for the peer to leave the link.
const detachWait = 5 * time.Second

// exposure is what the program may have done with the descriptor, under mu.
type exposure struct {
	exposed bool // it may have had it
	handled bool // we have given it, so there may be a copy
	lent    bool // for a call that may have read from it, since we last counted
	pinned  bool // the stream stays on the anchor for good
	polled  bool // so does its receiving direction, as the program has waited for the socket itself

	// Until a survey has followed the last Control, each Write first looks for bytes that came through a copy.
	mayBeCopied bool

	habit habit

	linkedAt, controlledAt time.Time // of the first link, and the end of the last Control
	doubtedAt              time.Time // no run is invited without a later survey
	following              bool      // one is to follow a Control

	controls, detaching int  // calls that are under way
	rawWriting          bool // likewise

	peerWatches bool // the peer's program may have had its own

	// A raw program may read or write its descriptor at any time, as under sdprun.
	raw bool
}

// checksWrites reports whether bytes that the program writes past us are found before its next Write.
func (e *exposure) checksWrites() bool { return e.controls > 0 || e.mayBeCopied }

// Expose says that the program may have the descriptor, though it has not asked us for it.
func (s *Stream) Expose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expose()
}

func (s *Stream) expose() {
	if !s.exposure.exposed {
		s.exposure.exposed = true
		if s.leg != nil {
			s.setPatience()
		}
	}
}

// lendDescriptor returns the RawConn through which the program gets it.
func (s *Stream) lendDescriptor() syscall.RawConn {
	if s.expose(); !s.exposure.handled && s.machine.In.Plain() {
		s.exposure.doubtedAt = time.Now()
	}
	s.exposure.handled, s.exposure.lent = true, true
	raw, _ := s.anchor.SyscallConn() // fails only for a nil connection
	return raw
}

// checkOptions follows the settings of the socket that a link would not honour.
func (s *Stream) checkOptions() {
	s.stopCountingPeeks() // another Control's
	if !s.exposure.pinned && s.socket.changesBytes() {
		s.pin()
	}
	if !s.in.shut && s.socket.readShut() {
		s.shutReading()
	}
}

// pin keeps both directions on the anchor from now on.
func (s *Stream) pin() {
	s.exposure.pinned = true
	s.recordPin()
	s.quitLink()
	go s.config.Pairing.Stop()
}

// checkBypass finds out whether the program has written or shut down through the
// descriptor. While a Write may be using the anchor, that is left to the next run's start.
func (s *Stream) checkBypass() {
	if phase := s.machine.Out.Phase; phase != move.OnAnchor && phase != move.Passing {
		s.checkOffsets()
	}
}

var errDisordered = errors.New("bytes were written on a descriptor that was kept from RawConn.Control; use RawConn.Write")

func (s *Stream) checkOffsets() {
	if !s.exposure.exposed || s.machine.Out.End == move.Sent || s.socket.hasTaken(s.out.offset()+s.greeting.Sent) {
		return
	}
	at, err := s.offsets()
	switch {
	case err != nil:
	case at.Ended:
		if failed, _ := s.socket.trouble(); failed {
			s.loseAnchor()
		} else {
			s.bypassed(true)
			s.feed(move.CloseWrite, 0)
		}
	case at.Written > s.out.offset():
		s.out.written.Add(at.Written - s.out.offset())
		s.history.sending = tcp
		s.recordPin()
		phase := s.machine.Out.Phase
		s.bypassed(s.exposure.checksWrites() || s.exposure.raw || phase != move.OnLink && phase != move.Stopping)
	}
}

// bypassed is told whether what the program has done is known to have followed its Writes.
// A raw reader would still miss one that is waiting for it.
func (s *Stream) bypassed(ordered bool) {
	if o := s.machine.Out; o.Raw && s.leg != nil && o.Phase != move.OnAnchor && o.Phase != move.Passing {
		s.out.uncertain = s.leg.Untaken()
		ordered = ordered && s.out.uncertain == 0
	}
	if ordered {
		s.feed(move.Bypassed, 0)
		return
	}
	s.hold(errDisordered)
	s.feed(move.Disordered, 0)
}

// countForeignReads adds to our offset what the program has read through the descriptor.
// If we did not lend it for that, it may do so again at any time. The caller holds rmu too.
func (s *Stream) countForeignReads() {
	e := &s.exposure
	if !e.exposed {
		return
	}
	lent := e.lent || e.controls > 0
	e.lent = false
	at, err := s.offsets()
	if err == nil && at.Read > s.in.offset() {
		s.socket.pastUrgent(func() { at, err = s.offsets() })
	}
	if err != nil || at.Read <= s.in.offset() || at.Ended && at.PeerEnded {
		return
	}
	n := at.Read - s.in.offset()
	s.takeNews() // an Up must find the offset that the machine has
	s.in.read.Add(n)
	s.feed(move.TookAnchor, int(min(n, math.MaxInt32)))
	if !lent {
		s.pin()
	}
}

// RawWrite is syscall.RawConn's Write. If f writes, the direction stays on the anchor.
func (s *Stream) RawWrite(f func(fd uintptr) bool) error {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	for {
		raw, err := s.beginRawWrite()
		if err != nil {
			return err
		}
		err = bare(raw.Write(f))
		s.endRawWrite()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = s.timedOut(&s.writing, s.anchor.SetWriteDeadline)
		}
		if !errors.Is(err, errAgain) {
			return err
		}
	}
}

func (s *Stream) beginRawWrite() (syscall.RawConn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	raw, o := s.lendDescriptor(), &s.machine.Out
	for s.leave(); ; s.feed(move.Impatient, 0) {
		if err := s.interrupted(&s.writing); err != nil {
			return nil, err
		}
		ready := func() bool { return o.Phase == move.OnAnchor || o.Phase == move.Left }
		if s.awaitUntil(s.answerWait(), ready) {
			s.feed(move.Pass, 0)
			s.exposure.rawWriting = true
			return raw, nil
		}
	}
}

func (s *Stream) endRawWrite() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.exposure.rawWriting = false
	if s.leg != nil && s.machine.Life == move.Open {
		s.checkOffsets()
	}
	s.feed(move.Passed, 0)
	s.review()
}

// The reasons why the descriptor cannot stand for the stream.
var (
	errUnreadInLink = errors.New("bytes that came by the fast path are unread, and their writer can no longer send them by TCP; read them first")
	errPeerStays    = errors.New("the peer has not left the fast path in time; it may be stopped")
	errUnsettled    = errors.New("the fast path has failed, and the peer may send its last bytes again; read the next byte first")
	errStreamBroken = errors.New("the connection has failed, and the socket would not show that")
)

// Detach moves both directions down for good, so that the anchor alone is the
// rest of the stream. If that cannot be, it says why, and the stream still works.
func (s *Stream) Detach() error {
	if err := s.closedError(); err != nil {
		return err
	}
	if err := s.config.Pairing.Settle(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	m, e := &s.machine, &s.exposure
	e.detaching++
	defer func() { e.detaching-- }()
	s.quitLink()
	s.awaitPeersRecall()
	s.awaitUntil(detachWait, func() bool {
		// A Read that is under way has yet to finish with a run that has gone back.
		tidied := m.Next(s.unread) < move.FinishRun || m.In.Phase != move.RunOver
		return m.Life != move.Open || m.AnchorIsStream() || m.Broken || !m.In.Recalling() && !m.In.Plain() && tidied
	})
	switch {
	case m.Life != move.Open:
		return net.ErrClosed
	case m.Broken || s.failure != nil:
		return errStreamBroken
	case m.AnchorIsStream():
		s.lendDescriptor()
		s.pin()
		s.feed(move.Bypassed, 0)
		return nil
	case m.In.Recalling() || m.In.Plain():
		return errPeerStays
	case s.unread > 0:
		return errUnreadInLink
	}
	return errUnsettled
}

// awaitPeersRecall comes before the socket leaves our hands with no FIN. A peer that waits
// on its own descriptor is about to ask for our last run back, unless it has read that.
func (s *Stream) awaitPeersRecall() {
	o := &s.machine.Out
	s.awaitReader(s.answerWait(), func() bool {
		if o.Phase != move.Left {
			return o.Phase == move.OnAnchor || o.Phase == move.Passing
		}
		return s.leg.Backlog() == 0 || !s.exposure.peerWatches
	})
	s.feed(move.Impatient, 0)
}
