//go:build sdprun

package stream

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/sdp"
)

// Outside is a stream on shared memory whose program keeps the descriptor, and does its own
// waiting. Its calls, and those of its Anchor, give EAGAIN where others would wait.
//
// The kernel says when there is room: a write that finds the link full goes on with the
// anchor, so EAGAIN always means that the socket is full.
type Outside struct {
	*Stream
	fd int

	served, missed atomic.Int32 // by the link
	bulk           atomic.Bool
}

const (
	// A write waits roomWait in all for room on the link, and 1 µs more for each 4 kB that
	// it has sent. It then keeps to the anchor for fullPause.
	roomWait  = 300 * time.Microsecond
	fullPause = 20 * time.Millisecond

	// It waits takeWait for a raw reader to take each piece.
	takeWait       = 300 * time.Microsecond
	forcedTakeWait = 5 * time.Millisecond
)

// NewOutside takes a new stream whose program has read and written so many bytes on fd.
func NewOutside(s *Stream, fd int, read, written uint64) *Outside {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in.read.Store(read)
	s.out.written.Store(written)
	s.exposure.raw = true
	s.expose()
	raw, _ := s.anchor.SyscallConn()  // fails only for a nil connection
	_ = raw.Control(func(uintptr) {}) // which tells a greeting that others may write
	return &Outside{Stream: s, fd: fd}
}

// Follow calls changed now and after each change of state, and returns once s is closed.
func (s *Outside) Follow(changed func()) {
	for {
		s.mu.Lock()
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		next, closed := s.changed, s.machine.Life == move.Closed
		s.mu.Unlock()
		if changed(); closed {
			return
		}
		<-next
	}
}

// A Lap is how the link has served since the last one.
type Lap struct {
	Paired bool // the two ends have ever been
	InStep bool // the peer is raw too
	Bulk   bool // a large call has missed it

	// These count the calls that have moved bytes. Missed is zero if an operator has wanted that.
	Served, Missed int
}

// EndLap begins the next.
func (s *Outside) EndLap() Lap {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := Lap{Paired: s.history.links > 0, InStep: s.machine.Out.Raw, Bulk: s.bulk.Swap(false), Served: int(s.served.Swap(0)), Missed: int(s.missed.Swap(0))}
	if s.policy.down || errors.Is(s.history.why, errPeerDown) || s.movesAreForced() {
		l.Missed = 0
	}
	return l
}

// count follows a call that has moved n bytes.
func (s *Outside) count(n int, served bool) {
	if n > 0 && served {
		s.served.Add(1)
	} else if n > 0 {
		s.missed.Add(1)
	}
	if n >= beatLen && !served {
		s.bulk.Store(true)
	}
}

// Outlook is what a read would find.
type Outlook struct {
	Ready bool
	Stamp uint64 // changes with each message

	// Leg is the link whose next message will make it ready. Otherwise the kernel or Follow tells.
	Leg *sdp.Leg
}

// Look passes arm to the Leg, if the stream is waiting for that.
func (s *Outside) Look(arm func(*sdp.Leg, link.Link)) Outlook {
	if o := lookAt(s.readFrom.Load(), arm); o.Ready || o.Leg != nil {
		return o
	}
	s.rmu.Lock()
	defer s.rmu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch task, _ := s.tidy(false); {
	case s.machine.Life != move.Open, task == move.AwaitAnswer:
		return Outlook{}
	case task == move.ReadLink:
		return lookAt(s.leg, arm)
	}
	// The program may have used up the kernel's edge while the anchor's turn had not come.
	return Outlook{Ready: host.Readable(s.socket)}
}

func lookAt(leg *sdp.Leg, arm func(*sdp.Leg, link.Link)) (o Outlook) {
	var open bool
	switch {
	case leg == nil:
	case arm == nil:
		o.Ready, open, o.Stamp = leg.Look(nil)
	default:
		o.Ready, open, o.Stamp = leg.Look(func(l link.Link) { arm(leg, l) })
	}
	if open {
		o.Leg = leg
	}
	return o
}

// Receive is recv, for a p that is not empty.
func (s *Outside) Receive(p []byte, peek bool) (n int, err error) {
	s.rmu.Lock()
	defer s.unlockReading()
	if leg := s.readFrom.Load(); leg != nil {
		if n, open := leg.ReadSome(p, peek); n > 0 {
			s.count(n, true)
			return n, nil
		} else if open {
			return 0, syscall.EAGAIN
		}
	}
	for err = errAgain; errors.Is(err, errAgain); {
		n, err = s.receive(p, peek)
	}
	switch {
	case errors.Is(err, errWouldBlock), errors.Is(err, errAwaitAnswer):
		return 0, syscall.EAGAIN
	case errors.Is(err, io.EOF):
		return 0, s.reported(s.endError())
	}
	return n, err
}

// reported is for an error that a call is about to give. If the socket has it too, as after
// a reset of our own, poll must no longer show it.
func (s *Outside) reported(err error) error {
	if errors.Is(err, syscall.ECONNRESET) {
		_, _ = s.socket.call(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR) })
	}
	return err
}

// awaitForgone gives bytes that are changing their path a moment to reach the socket, as the
// program may count on them. It reports whether there were any. The caller holds mu.
func (s *Outside) awaitForgone() bool {
	if !s.in.forgone {
		return false
	}
	for in := &s.machine.In; in.Recall == move.Asked && s.machine.Life == move.Open; s.takeNews() {
		s.await(time.Time{})
	}
	s.in.forgone = false
	s.socket.ackAtOnce()
	return true
}

// Unread is FIONREAD.
func (s *Outside) Unread() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		waiting := s.socket.waiting()
		if s.review(); s.machine.In.Forsaken {
			return waiting
		} else if !s.awaitForgone() {
			return waiting + s.unread
		}
	}
}

func (s *Outside) receive(p []byte, peek bool) (n int, err error) {
	var from source
	if !s.linkless.Load() {
		s.mu.Lock()
		if from, err = s.look(); s.awaitForgone() {
			from, err = s.look()
		}
		s.mu.Unlock()
	}
	switch {
	case err != nil:
		return 0, err
	case from.leg != nil:
		n, open := from.leg.ReadSome(p, peek)
		if n == 0 && open {
			return 0, errWouldBlock
		} else if n == 0 {
			return 0, errAgain
		}
		s.count(n, true)
		return n, s.tookFromLink(nil)
	case peek && from.count > 0:
		return s.socket.recv(p[:min(len(p), from.count)], unix.MSG_PEEK)
	case peek:
		return s.socket.recv(p, unix.MSG_PEEK)
	}
	n, err = s.readSource(from, p)
	s.count(n, false)
	return n, err
}

// Send is sendmsg, for buffers that hold total bytes, which is more than none. It consumes bufs.
func (s *Outside) Send(bufs [][]byte, total int) (n int, err error) {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	to, left := s.settledRoute(), false
	if to.leg != nil && !s.untouched() {
		to = route{}
	}
	for ; n < total && err == nil; to = (route{}) {
		if to.leg == nil && !s.linkless.Load() {
			to, err = s.route(left)
		}
		sent := 0
		switch {
		case err != nil:
		case to.raw:
			sent = s.sendInStep(to.leg, &bufs, total-n)
		case to.leg != nil:
			sent, left = s.sendOnLink(to.leg, &bufs, total-n), true
			s.count(sent, true)
		default:
			sent, err = s.writeSome(route{limit: anchorStep}, bufs, 0)
			s.count(sent, false)
			Consume(&bufs, sent)
			for len(bufs) > 0 && len(bufs[0]) == 0 {
				bufs = bufs[1:]
			}
		}
		n += sent
	}
	if n == 0 {
		return 0, s.reported(err)
	}
	if anchorFailed(err) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.hold(err)
	}
	return n, nil
}

// untouched reports whether the kernel has had no bytes but ours. Since each write on the
// link asks first, any others come behind all of the link's.
func (s *Outside) untouched() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return hasTaken(s.fd, s.out.offset()+s.greeting.Sent)
}

func (s *Outside) sendOnLink(leg *sdp.Leg, bufs *[][]byte, total int) (n int) {
	next := func(room []byte) (copied int) {
		for _, p := range *bufs {
			if copied += copy(room[copied:], p); copied == len(room) {
				break
			}
		}
		Consume(bufs, copied)
		return copied
	}
	for waited := time.Duration(0); waited < roomWait+time.Duration(n/4); {
		sent, err := leg.WriteSome(total-n, next)
		if n += sent; err != nil || n == total {
			return n
		}
		before := time.Now()
		poller.YieldThread()
		waited += 2 * time.Since(before) // the look takes about as long
	}
	s.lockstep.riseAt = time.Now().Add(fullPause)
	return n
}

// sendInStep returns once the reader has taken the bytes that it counts, or the run is over.
func (s *Outside) sendInStep(leg *sdp.Leg, bufs *[][]byte, total int) (n int) {
	for goesOn := true; goesOn; {
		piece := min(total-n, pieceLen)
		s.beginStep(leg)
		if s.lockstep.company = 0; s.lockstep.alone {
			s.lockstep.company = 1 // a thread that has other streams never waits for free
		}
		sent := s.sendOnLink(leg, bufs, piece)
		s.count(sent, s.lockstep.alone)
		since := time.Now()
		goesOn = s.endStep(leg, sent, since, sent == piece && s.spinUntilTaken(leg, since))
		if n += sent; goesOn && n == total {
			return n
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leave()
	s.review()
	s.feed(move.Abandoned, 0)
	return max(n-s.out.uncertain, 0)
}

func (s *Outside) spinUntilTaken(leg *sdp.Leg, since time.Time) bool {
	limit := takeWait
	if s.movesAreForced() {
		limit = forcedTakeWait
	}
	for ; time.Since(since) < limit; poller.YieldThread() {
		for range 16 {
			if leg.Untaken() == 0 {
				return true
			}
			cpu.Pause()
		}
	}
	return false
}

// route is chooseRoute for a write that may not wait for the kernel.
func (s *Outside) route(left bool) (route, error) {
	if err := s.socket.Control(func(uintptr) {}); err != nil {
		return route{}, err // the descriptor was closed behind our back
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	if s.checkBypass(); left {
		s.giveWay()
	}
	for ; ; s.review() {
		switch m := s.machine; {
		case m.Life != move.Open:
			return route{}, net.ErrClosed
		case !m.MayWrite():
			return route{}, s.reportOr(syscall.EPIPE)
		case m.Out.Phase == move.OnLink, s.rise():
			return route{leg: s.leg, raw: m.Out.Raw}, nil
		case m.Out.Phase == move.OnAnchor, m.Out.Phase == move.Left:
			s.feed(move.Pass, 0)
			return route{}, nil
		case m.Out.Phase == move.Repeating:
			return route{}, syscall.EAGAIN
		default:
			s.await(time.Now().Add(time.Millisecond))
		}
	}
}

// Detach is Stream's, but need not wait for the peer.
func (s *Outside) Detach() error {
	s.rmu.Lock()
	s.mu.Lock()
	if s.tidy(false); s.leg != nil && s.machine.Life == move.Open {
		s.pin()
		s.feed(move.Forsake, 0)
	}
	s.mu.Unlock()
	s.rmu.Unlock()
	return s.Stream.Detach()
}

// Leave closes the stream, but not its socket. With heir set, the socket may have other holders.
func (s *Outside) Leave(heir bool) {
	s.mu.Lock()
	s.exposure.handled = s.exposure.handled || heir
	s.mu.Unlock()
	_ = s.Close() // whatever went wrong, the peer has been reset
}

// Reset ends the connection for all who have its socket.
func (s *Outside) Reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reset()
}
