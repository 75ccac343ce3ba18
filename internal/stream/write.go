package stream

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/sdp"
)

// anchorStep is the most that goes to the anchor between two chances to move up.
const anchorStep = 256 << 10

// outbound is what the sending direction has beside the machine. All but the atomic is
// under mu.
type outbound struct {
	written atomic.Uint64 // by the program, to the anchor
	added   uint64        // to the anchor, by us

	owed       []byte // to the anchor, ahead of the program's next bytes
	headerLeft int    // of those
	uncertain  int    // how many bytes a failed link may have lost
	marker     marker

	shutError error // that the kernel gave for our FIN
	diverted  bool  // a write may have met the stand-in of host.FeignInput, and failed for that
}

// offset is the place on the anchor of its next byte.
func (o *outbound) offset() uint64 { return o.written.Load() + o.added }

// Write is net.Conn's.
func (s *Stream) Write(p []byte) (int, error) {
	n := 0
	if leg := s.writeTo.Load(); leg != nil && !s.remote {
		if sent, left := leg.TryWrite(p); sent && !left {
			return len(p), nil
		} else if sent {
			n = len(p)
		}
	}
	s.wmu.Lock()
	defer s.wmu.Unlock()
	s.countOneWay(len(p))
	if n == 0 && len(p) <= anchorStep && (s.linkless.Load() || s.staysDown()) {
		n, err := s.anchor.Write(p)
		if err = s.gaveToAnchor(n, bare(err)); !errors.Is(err, errAgain) {
			return n, err
		}
		more, err := s.write([][]byte{p[n:]}, 0, len(p)-n)
		return n + more, err
	}
	return s.write([][]byte{p}, n, len(p))
}

// WriteBuffers writes the buffers as one Write.
func (s *Stream) WriteBuffers(bufs [][]byte) (int, error) {
	total := 0
	for _, p := range bufs {
		total += len(p)
	}
	s.wmu.Lock()
	defer s.wmu.Unlock()
	if total == 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		return 0, s.interrupted(&s.writing)
	}
	s.countOneWay(total)
	return s.write(bufs, 0, total)
}

// write sends the total bytes of bufs, of which the link has taken n. The caller holds wmu.
func (s *Stream) write(bufs [][]byte, n, total int) (int, error) {
	var to route
	if n == 0 && total > 0 && !s.policy.oneWay {
		to = s.settledRoute()
	}
	left := n > 0
	for ; ; to.leg = nil {
		if to.leg == nil && (left || !s.linkless.Load() && !s.staysDown()) {
			var err error
			if to, err = s.chooseRoute(n > 0 && n == total, left, total == 0); err != nil || to.done {
				return max(n-to.uncounted, 0), err
			}
		} else if to.leg == nil {
			to = route{limit: anchorStep}
		}
		k, err := s.writeOn(to, bufs, n)
		n += k
		left = to.leg != nil && err != nil
		if left && !errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, errAgain) {
			continue
		}
		if err != nil || n == total {
			return n, err
		}
	}
}

// settledRoute has no link unless a Write may go round the machine.
func (s *Stream) settledRoute() route {
	if leg := s.writeToRaw.Load(); leg != nil {
		return route{leg: leg, raw: true}
	}
	return route{leg: s.writeTo.Load()}
}

func (s *Stream) writeOn(to route, bufs [][]byte, skip int) (int, error) {
	if to.raw {
		return s.writeInStep(to, bufs, skip)
	}
	return s.writeSome(to, bufs, skip)
}

// writeSome writes bytes of bufs that follow the first skip.
func (s *Stream) writeSome(to route, bufs [][]byte, skip int) (int, error) {
	for len(bufs) > 1 && skip >= len(bufs[0]) {
		bufs, skip = bufs[1:], skip-len(bufs[0])
	}
	p, more := bufs[0][skip:], bufs[1:]
	if to.leg != nil && !s.remote {
		return to.leg.Write(p, more)
	}
	// Gather small buffers, so that they cost one system call or one message.
	if len(more) > 0 && len(p) < scratchLen {
		scratch := scratchPool.Get().(*scratchBuffer)
		defer scratchPool.Put(scratch)
		n := copy(scratch[:], p)
		for ; len(more) > 0 && n < scratchLen; more = more[1:] {
			n += copy(scratch[n:], more[0])
		}
		p = scratch[:n]
	}
	if to.leg != nil {
		return to.leg.Write(p, nil)
	}
	n, err := s.anchor.Write(p[:min(len(p), to.limit)])
	return n, s.gaveToAnchor(n, bare(err))
}

// Consume takes n bytes that have been written off the front of bufs.
func Consume(bufs *[][]byte, n int) {
	for left := n; len(*bufs) > 0; *bufs = (*bufs)[1:] {
		first := &(*bufs)[0]
		if len(*first) > left {
			*first = (*first)[left:]
			break
		}
		left -= len(*first)
		*first = nil
	}
}

// gaveToAnchor follows a write that ended with err, and returns the stream's error.
func (s *Stream) gaveToAnchor(n int, err error) error {
	s.out.written.Add(uint64(n))
	s.exposure.habit.anchorCalls.Add(1)
	if err == nil && s.staysDown() {
		return nil
	}
	if err != nil {
		defer s.anchorGave(err)
	}
	wanted := s.linkless.Load()
	if !wanted || err != nil {
		s.mu.Lock()
		if n > 0 {
			s.policy.lastOnAnchor = time.Now()
		}
		if s.machine.Out.Phase == move.Passing {
			s.feed(move.Passed, n)
			s.review()
		}
		if s.closeCaused(err) {
			err = net.ErrClosed
		} else if errors.Is(err, syscall.EPIPE) {
			err = s.reportOr(err)
		} else if errors.Is(err, syscall.EBADF) && s.out.diverted {
			err, s.out.diverted = errAgain, false
		}
		wanted = s.wantsLink()
		s.mu.Unlock()
	}
	if wanted && n > 0 {
		s.config.Pairing.Traffic(n)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return s.timedOut(&s.writing, s.anchor.SetWriteDeadline)
	}
	return err
}

// A route is where a Write goes on.
type route struct {
	leg   *sdp.Leg
	raw   bool // so is its reader
	limit int  // without a leg, the most bytes that the anchor gets for now

	done      bool
	uncounted int // of the bytes that the link took, if the Write has failed
}

// chooseRoute waits until the sending direction has one. With complete set, the Write has
// no more bytes, and waits only until none of them depends on this process. left says
// that the link has refused it, and empty that it has no bytes for any link.
func (s *Stream) chooseRoute(complete, left, empty bool) (route, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	if left && !complete {
		s.giveWay()
	} else if left && (s.remote && !s.policy.beating || s.machine.Out.Raw) {
		s.leave()
	}
	for impatientAt := (time.Time{}); ; s.review() {
		if s.exposure.checksWrites() {
			s.checkBypass()
			s.checkCopied()
			s.review()
		}
		m, stop := s.machine, s.interrupted(&s.writing)
		switch phase := m.Out.Phase; {
		case left && m.Life != move.Open:
			return route{uncounted: s.out.uncertain}, stop
		case left && s.out.uncertain > 0 && (m.Broken || s.failure != nil):
			return route{uncounted: s.out.uncertain}, s.reportOr(syscall.EPIPE)
		case complete && !m.Out.Owes():
			s.out.uncertain = 0
			return route{done: true}, nil
		case stop != nil || !m.MayWrite():
			return s.refuse(complete, stop)
		case phase == move.OnLink && empty:
			return route{done: true}, nil
		case phase == move.OnLink && s.policy.oneWay:
			s.giveWay()
		case phase == move.OnLink, phase == move.OnAnchor && !empty && s.rise():
			return route{leg: s.leg, raw: m.Out.Raw}, nil
		case phase == move.OnAnchor && !empty && (s.awaitInvitation() || s.awaitDrain()):
		case phase == move.OnAnchor, phase == move.Left:
			s.out.uncertain = 0
			s.feed(move.Pass, 0)
			return route{limit: s.anchorLimit()}, nil
		case phase != move.Fetching:
			s.await(s.writing.at)
		case impatientAt.IsZero():
			impatientAt = time.Now().Add(s.fetchWait())
		case time.Now().Before(impatientAt):
			s.await(earlier(impatientAt, s.writing.at))
		default:
			s.feed(move.Impatient, 0)
		}
	}
}

// refuse ends a Write that may go no further. What the link has taken counts as written.
func (s *Stream) refuse(complete bool, stop error) (route, error) {
	s.out.uncertain = 0
	if s.feed(move.Abandoned, 0); s.machine.Out.Phase == move.Fetching && s.machine.Out.TakesBack {
		s.feed(move.Impatient, 0) // no later bytes are to follow those
	}
	switch {
	case complete:
		return route{done: true}, nil
	case stop != nil:
		return route{}, stop
	}
	return route{}, s.reportOr(syscall.EPIPE)
}

// advanceSending feeds the event that the sending direction is waiting for, if that has
// happened. The caller holds mu.
func (s *Stream) advanceSending() {
	o := &s.out
	switch s.machine.Out.Phase {
	case move.Stopping:
		if owed, stopped := s.leg.Stopped(); stopped && len(owed) > 0 && s.machine.Link == move.Live {
			o.owed = owed // the link's end is in the next news
		} else if stopped {
			o.owed = append(o.owed, owed...)
			o.uncertain = len(o.owed)
			if s.checkBypass(); s.machine.Out.Phase == move.Stopping {
				s.feed(move.Stopped, o.uncertain)
			}
		}
	case move.Falling, move.Backing:
		if s.confirmed {
			s.feed(move.Confirmed, 0)
		}
	case move.Fetching:
		if owed, complete := s.leg.Fetched(); complete {
			o.owed = owed
			s.history.wentBack.Sent += uint64(len(owed))
			s.feed(move.Fetched, len(owed))
		}
	case move.Repeating:
		s.pay()
	}
}

// pay gives the anchor as much as it takes of what is owed.
func (s *Stream) pay() {
	o := &s.out
	if s.checkBypass(); s.machine.Broken {
		return
	}
	n, err := s.socket.send(o.owed)
	if n < len(o.owed) && !anchorFailed(err) && (s.machine.Out.Debt == move.Copied || !s.remote) {
		// Their reader may take nothing until the kernel has them all.
		s.socket.withRoom(len(o.owed)-n, func() {
			var more int
			more, err = s.socket.send(o.owed[n:])
			n += more
		})
	}
	o.owed, o.added, o.headerLeft = o.owed[n:], o.added+uint64(n), max(o.headerLeft-n, 0)
	if anchorFailed(err) {
		s.hold(err)
	} else if len(o.owed) > 0 {
		return
	}
	o.owed, o.headerLeft = nil, 0
	s.feed(move.Flushed, 0)
}
