package stream

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
)

const (
	// partWait is how long Close waits for a remote link to confirm its last messages.
	// The anchor then takes over.
	partWait = 250 * time.Millisecond

	// Repeats come within repeatWait of a link's failure, since the peer's run ends
	// within a second, and its sends fail within two.
	repeatWait = 3 * time.Second

	// debtWait is how long Close waits for the kernel to take bytes that a Write has counted.
	debtWait = time.Minute
)

var (
	errSlowToClose = errors.New("the peer did not confirm the last bytes in time")
	errUnpaid      = fmt.Errorf("the link failed, and the peer has not taken its last bytes by TCP: %w", syscall.ETIMEDOUT)
)

// ending is what closing needs beside the machine, under mu.
type ending struct {
	reset    bool      // we have reset the anchor
	failedAt time.Time // of the last link that failed

	marked    bool // SO_LINGER is ours, so that an exit resets the peer
	ownLinger int  // and this is the program's
}

// SetLinger is *net.TCPConn's.
func (s *Stream) SetLinger(seconds int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.machine.Life != move.Open:
		return net.ErrClosed
	case s.ending.marked:
		s.ending.ownLinger = seconds
		return nil
	}
	return bare(s.anchor.SetLinger(seconds))
}

// markLinger keeps our mark from whoever has the descriptor.
func (s *Stream) markLinger() {
	e := &s.ending
	mark := s.machine.ResetsOnExit() && s.machine.Life != move.Closed && s.exposure.controls == 0
	// These fail only once the anchor is closed.
	switch {
	case mark && !e.marked:
		e.ownLinger = host.Linger(s.socket)
		_ = s.anchor.SetLinger(0)
	case e.marked && !mark:
		_ = s.anchor.SetLinger(e.ownLinger)
	}
	e.marked = mark
}

// reset ends the connection for all who have its socket.
func (s *Stream) reset() {
	if !s.ending.reset {
		s.ending.reset = true
		s.socket.dissolve()
		// After a reset from the peer, the kernel gives the error once, and then the end.
		if failed, _ := s.socket.trouble(); failed && s.exposure.raw {
			s.socket.shutRead()
		}
	}
}

func (s *Stream) closedError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Life != move.Open {
		return net.ErrClosed
	}
	return nil
}

// closeCaused reports whether a call has met the FIN or the reset that Close sends before it
// closes the anchor. The caller holds mu.
func (s *Stream) closeCaused(err error) bool {
	return s.machine.Life != move.Open && (errors.Is(err, syscall.EPIPE) || s.ending.reset && anchorFailed(err))
}

// CloseRead is *net.TCPConn's. The anchor alone has its habits, so the link is left.
func (s *Stream) CloseRead() error {
	s.mu.Lock()
	if s.machine.Life != move.Open {
		s.mu.Unlock()
		return net.ErrClosed
	}
	s.shutReading()
	s.mu.Unlock()
	return bare(s.anchor.CloseRead())
}

func (s *Stream) shutReading() {
	s.in.shut = true
	s.feed(move.Recall, 0)
	s.awaitUntil(s.answerWait(), func() bool { return s.machine.In.Recall != move.Asked })
}

// CloseWrite is *net.TCPConn's. Its FIN follows the bytes that are owed, in the background
// if need be.
func (s *Stream) CloseWrite() error {
	s.mu.Lock()
	switch m := s.machine; {
	case m.Life != move.Open:
		s.mu.Unlock()
		return net.ErrClosed
	case m.Broken:
		s.mu.Unlock()
		return syscall.ENOTCONN
	case m.Out.End == move.Sent, s.history.links == 0:
		// The anchor may have a greeting to settle, which must not hold mu.
		s.machine, _ = m.Step(move.Event{Kind: move.CloseWrite})
		s.mu.Unlock()
		return bare(s.anchor.CloseWrite())
	}
	defer s.mu.Unlock()
	s.feed(move.CloseWrite, 0)
	if !s.awaitUntil(s.answerWait(), func() bool { return s.machine.Out.End == move.Sent }) {
		s.feed(move.Impatient, 0)
		time.AfterFunc(s.answerWait(), s.loseAllPatience)
	}
	return s.out.shutError
}

// loseAllPatience keeps a FIN from waiting for a peer that has stopped.
func (s *Stream) loseAllPatience() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Out.End == move.Due && s.machine.Link == move.Live {
		s.feed(move.Impatient, 0)
		time.AfterFunc(s.answerWait(), s.loseAllPatience)
	}
}

// Close is net.Conn's.
func (s *Stream) Close() error {
	s.mu.Lock()
	if s.machine.Life != move.Open {
		s.mu.Unlock()
		return net.ErrClosed
	}
	if s.history.links == 0 {
		return s.closeUnmoved()
	}
	if s.exposure.handled {
		s.checkBypass()
		s.feed(move.CloseWithHeir, 0)
	} else {
		s.feed(move.Close, 0)
	}
	var err error
	if s.review(); s.machine.Life != move.Closed {
		err = s.windUp()
	}
	closed := s.machine.Life == move.Closed
	s.mu.Unlock()
	s.config.Pairing.Stop()
	if !closed {
		go s.linger()
		return nil
	}
	if closeErr := s.letGo(); err == nil {
		return closeErr
	}
	return err
}

// closeUnmoved is for a stream that has never had a link. It drops mu.
func (s *Stream) closeUnmoved() error {
	s.machine.Life = move.Closed
	s.linkless.Store(false)
	s.wakeWaiters()
	s.mu.Unlock()
	s.config.Pairing.Stop()
	return bare(s.anchor.Close())
}

// closeIfDue is for a caller that has tidied, under mu.
func (s *Stream) closeIfDue() {
	if life := s.machine.Life; life != move.Parting && life != move.Lingering {
		return
	}
	// Part of a header would pass for the program's bytes.
	if left := s.out.headerLeft; left == 0 || left == headerLen {
		s.feed(move.Tidied, 0)
	}
}

// windUp takes a Close as far as the process must stay for.
func (s *Stream) windUp() error {
	m := &s.machine
	s.reading.suspend(s.anchor.SetReadDeadline)
	s.writing.suspend(s.anchor.SetWriteDeadline)
	if m.Heir {
		s.awaitPeersRecall()
	}
	if m.Out.Raw {
		s.awaitUntil(partWait, func() bool {
			return m.Life != move.Leaving || m.Out.Phase == move.Repeating || m.Out.Phase == move.OnAnchor
		})
		s.feed(move.Impatient, 0)
	}
	if s.leg != nil && !s.awaitUntil(partWait+2*s.answerWait(), func() bool { return m.Link != move.Live }) {
		s.leg.Cut(errSlowToClose)
	}
	over := func() bool { return m.Life >= move.Lingering }
	if s.awaitUntil(debtWait, func() bool { return over() || m.Link != move.Live && m.Out.Phase == move.Repeating }); !over() {
		s.socket.growSendBuffer(len(s.out.owed))
	}
	if !s.awaitUntil(debtWait, over) {
		s.feed(move.GaveUp, 0)
		return errUnpaid
	}
	s.awaitRepeats(partWait)
	return nil
}

// awaitRepeats ends a Close that lingers, unless that takes longer than limit. Repeats
// can do harm only while our own bytes are still in the kernel.
func (s *Stream) awaitRepeats(limit time.Duration) {
	m := &s.machine
	closed := func() bool { return m.Life == move.Closed }
	// The kernel tells nobody that its queue is empty.
	for end, pause := time.Now().Add(limit), time.Millisecond; !closed(); pause = min(2*pause, partWait) {
		expected := m.Heir || m.In.Repeats > 0 || time.Since(s.ending.failedAt) < repeatWait
		if !expected || s.socket.unsent() == 0 {
			s.feed(move.GaveUp, 0)
		} else if time.Now().After(end) {
			return
		}
		s.awaitUntil(pause, closed)
	}
}

func (s *Stream) linger() {
	s.mu.Lock()
	s.awaitRepeats(debtWait)
	s.machine.Life = move.Closed // with no reset, so that the kernel goes on sending
	s.mu.Unlock()
	_ = s.letGo() // Close has returned
}

// letGo frees all that a stream has, once its machine is closed.
func (s *Stream) letGo() error {
	s.mu.Lock()
	if s.policy.beat != nil {
		s.policy.beat.Stop()
	}
	if s.leg != nil {
		s.leg.Close()
	}
	s.out.owed = nil
	s.watch.stop(s.socket)
	s.mu.Unlock()
	return bare(s.anchor.Close())
}
