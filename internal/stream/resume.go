package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/host"
)

// When a remote link fails, the writer puts a resume header on the anchor, and
// behind it the link's bytes from the offset that the header names.
//
// A reader that never heard of the move would take that header for data. So a
// writer that has had fewer bytes acknowledged than a header is long sends no
// header, and all of the link's bytes. A reader that has had fewer knows that no
// header can come. Any other reader is sent at least that many bytes either way,
// and can wait for them to see whether they start with the move's random marker.
const (
	markerLen       = 24
	resumeHeaderLen = markerLen + 8
)

const (
	// maxKept is far more than the credits of an honest peer and one zero-copy
	// transfer. A peer that lets more go unacknowledged loses the link.
	maxKept = 48 << 20

	// With more than this unacknowledged, our death could lose some of it unnoticed.
	trustedBytes  = 32 << 10
	trustedWrites = 2

	// A writer asks for an acknowledgement once it has been quiet for a tick. Ticks
	// grow while it is busy, and are short only while its death would be a reset.
	firstTick     = 2 * time.Millisecond
	lastRiskyTick = 16 * time.Millisecond
	lastTick      = 100 * time.Millisecond

	// deathWait is how long a link that the peer has disconnected may be the first
	// sign of its death. Bytes sent meanwhile would turn its FIN into a reset.
	deathWait = 500 * time.Millisecond
)

// keeper holds the bytes that a remote link may yet lose.
type keeper struct {
	marker [markerLen]byte
	kept   ring // the link's bytes from offset from on
	from   uint64
	run    int  // Writes since the peer last had everything
	asked  bool // for an acknowledgement of all that is kept

	local atomic.Pointer[leg] // outbound.link, if that is shared memory

	timer   *time.Timer
	tick    time.Duration // zero unless the timer is set
	busy    atomic.Bool   // there was a Write since the timer was set
	probing bool
}

func (k *keeper) startKeeping(marker [32]byte) {
	k.stopKeeping()
	k.marker = [markerLen]byte(marker[:])
}

func (k *keeper) stopKeeping() {
	k.kept, k.from, k.run, k.asked, k.probing = ring{}, 0, 0, false, false
}

func (k *keeper) size() int { return k.kept.size }

// resumePoint is the offset from which a writer would send again.
func resumePoint(acked uint64) uint64 {
	if acked < resumeHeaderLen {
		return 0
	}
	return acked
}

// forget drops the bytes that will never be sent again. It returns how many bytes
// beyond the kept ones that goes for.
func (k *keeper) forget(acked uint64) (beyond int) {
	n := int(max(resumePoint(acked), k.from) - k.from)
	k.from += uint64(n)
	beyond = max(n-k.size(), 0)
	k.kept.drop(n - beyond)
	return beyond
}

func (k *keeper) resumeFrom(acked uint64) []byte {
	k.forget(acked)
	if k.from == 0 {
		return k.kept.after(nil)
	}
	return k.kept.after(binary.BigEndian.AppendUint64(k.marker[:], k.from))
}

// beforeKeeping starts the watch over a Write, which may block on a dead link.
func (s *Stream) beforeKeeping(l *leg) {
	k := &s.out.keeper
	if !k.busy.Load() {
		k.busy.Store(true)
	}
	if k.asked = false; !k.probing {
		k.probing = true
		l.probe(true)
	}
	if k.tick == 0 {
		s.tickAfter(lastTick)
	}
}

// keep copies what the peer has not acknowledged of p, which the link has taken.
func (s *Stream) keep(l *leg, p []byte) {
	k := &s.out.keeper
	acked := l.carrier.Acked()
	if acked >= k.from+uint64(k.size()) {
		k.run = 0
	}
	p = p[k.forget(acked):]
	k.kept.push(p)
	if k.run++; k.size() > maxKept {
		l.carrier.Cut(errNoAcks)
	}
	if risky := k.run > trustedWrites || k.size() > trustedBytes; risky && !s.linger.set.Load() {
		s.markLinger(true)
		s.tickAfter(firstTick)
	}
}

func (s *Stream) tickAfter(d time.Duration) {
	k := &s.out.keeper
	if k.tick = d; k.timer == nil {
		k.timer = time.AfterFunc(d, s.onTick)
	} else {
		k.timer.Reset(d)
	}
}

func (s *Stream) onTick() {
	s.turn.Lock()
	defer s.turn.Unlock()
	k := &s.out.keeper
	last := k.tick
	if k.tick = 0; !k.busy.Swap(false) {
		s.tendAfter(last)
		return
	}
	if s.linger.set.Load() {
		s.tickAfter(min(max(2*last, firstTick), lastRiskyTick))
	} else {
		s.tickAfter(lastTick)
	}
}

// tendIfFree is tend for a caller that must not wait.
func (s *Stream) tendIfFree() {
	if !s.turn.TryLock() {
		return
	}
	defer s.turn.Unlock()
	if l := s.out.link; l != nil && l.remote {
		if s.out.forget(l.carrier.Acked()); s.out.size() == 0 {
			s.markLinger(false)
		}
	}
}

// tend does what the sending direction needs when no Write is doing it, and never
// waits. The caller holds turn.
func (s *Stream) tend() { s.tendAfter(0) }

// tendAfter is tend at the end of a quiet tick of that length.
func (s *Stream) tendAfter(tick time.Duration) {
	o := &s.out
	if l := o.link; l != nil && l.remote {
		s.tendLink(l, tick > 0)
		if o.link != nil {
			return
		}
	}
	if len(o.owed) > 0 {
		s.mu.Lock() // a Read that finds the error gone must find it held
		n, err := sendNow(s.raw, o.owed)
		if anchorFailed(err) {
			s.failure.hold(err)
		}
		s.mu.Unlock()
		o.owed, o.offset = o.owed[n:], o.offset+uint64(n)
		if len(o.owed) > 0 && (err == nil || errors.Is(err, errWouldBlock)) {
			s.markLinger(true)
			s.tickAfter(min(max(2*tick, firstTick), lastTick))
			return
		}
	}
	o.owed = nil
	s.markLinger(false)
	if o.shut.Load() && !o.finSent && !s.closed.Load() {
		o.finSent = true
		_ = s.anchor.CloseWrite() // CloseWrite has returned already
	}
}

func (s *Stream) tendLink(l *leg, quiet bool) {
	o := &s.out
	switch st := l.carrier.State(); {
	case st.Settled && o.shut.Load():
		o.link = nil
		o.stopKeeping()
		s.mu.Lock()
		l.outDone = true
		s.review()
		s.mu.Unlock()
	case st.Gone:
		if wait := s.untilResume(l); wait > 0 {
			s.tickAfter(wait)
		} else {
			s.leaveLink(l)
		}
	case st.Settled:
		o.forget(l.carrier.Acked())
		s.markLinger(false)
		if o.tick == 0 {
			o.kept.resize(o.size())
			o.probing = false
			l.probe(false)
		}
	case quiet && o.asked:
		s.markLinger(true)
	case quiet:
		o.asked = true
		l.carrier.AskForAck()
		s.tickAfter(lastTick)
	}
}

// untilResume returns how long to wait before a link that has ended is left.
func (s *Stream) untilResume(l *leg) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	if l.peerLives || l.peerClosed || s.closed.Load() || !errors.Is(l.cause, syscall.ECONNRESET) {
		return 0
	}
	return deathWait - time.Since(l.endedAt)
}

// lingerMark makes the death of this process a reset while that could lose bytes.
// The kernel would otherwise end the anchor with a FIN, which the peer would take
// for the end of the stream.
type lingerMark struct {
	set atomic.Bool // changed under mu
	own int         // the program's SetLinger, while set
}

func (s *Stream) markLinger(set bool) {
	if s.linger.set.Load() == set {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// These fail only once the anchor is closed.
	if s.linger.set.Store(set); set {
		s.linger.own = host.Linger(s.raw)
		_ = s.anchor.SetLinger(0)
	} else {
		_ = s.anchor.SetLinger(s.linger.own)
	}
}

// resumption is the reader's way from a failed link back into the stream.
type resumption struct {
	leg      *leg
	had      uint64 // bytes that the link gave
	repeated uint64 // of those, how many the anchor has yet to repeat
	header   bool   // may come first
	begun    bool   // the anchor has given something

	// whole says that the peer's adapter was heard until the link ended. If the
	// anchor then ends too, the peer has died, and nothing of its was lost.
	whole bool
}

func newResumption(l *leg, cause error) *resumption {
	had := l.conn.Counters().BytesReceived
	return &resumption{leg: l, had: had, repeated: had, header: had >= resumeHeaderLen, whole: errors.Is(cause, syscall.ECONNRESET)}
}

// skipRepeated takes a step past the header and the bytes that come a second time.
func (s *Stream) skipRepeated(wait bool) error {
	in, r := &s.in, s.in.resuming
	need := min(r.repeated, scratchLen)
	if r.header {
		need = resumeHeaderLen
	}
	if short := int(need) - len(in.ahead); short > 0 && (r.header || len(in.ahead) == 0) {
		err := s.fetchAhead(short, wait)
		if r.begun = r.begun || len(in.ahead) > 0; err == nil {
			return errAgain
		}
		if !errors.Is(err, io.EOF) || s.readIsShut() {
			return err
		}
		if in.ended, in.ahead = true, nil; r.begun || !r.whole {
			s.hold(syscall.ECONNRESET)
		}
		return s.endResumption()
	}
	if r.header {
		if r.header = false; bytes.HasPrefix(in.ahead, r.leg.peerMarker[:]) {
			from := binary.BigEndian.Uint64(in.ahead[markerLen:])
			if from > r.had {
				s.mu.Lock()
				s.breach(r.leg, "the peer resumed beyond the bytes that had arrived")
				s.mu.Unlock()
				in.ended, in.ahead = true, nil
				return s.endResumption()
			}
			in.ahead, r.repeated = in.ahead[resumeHeaderLen:], r.had-from
		}
	}
	n := min(uint64(len(in.ahead)), r.repeated)
	in.ahead, r.repeated, r.begun = in.ahead[n:], r.repeated-n, true
	if r.repeated > 0 {
		return errAgain
	}
	return s.endResumption()
}

func (s *Stream) endResumption() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in.resuming.leg.inDone = true
	s.in.resuming = nil
	s.review()
	return errAgain
}

func (s *Stream) readIsShut() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.readShut
}
