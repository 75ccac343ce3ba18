package stream

import (
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

// A raw reader may turn to its descriptor at any time, and we may die or write past the link.
// So a Write to one returns only when the reader has taken its bytes, or they have gone back to
// the anchor. This file keeps the direction on the anchor where those waits cost more than TCP.

const (
	// A Write on the link is worth some waiting, and a nanosecond more for every few bytes. One
	// that follows an answer is worth more, as TCP would then have to wake the reader, and
	// most if the process has written to no other such stream since.
	worthOfWrite       = time.Microsecond
	worthOfAnswer      = 3 * time.Microsecond
	worthOfLoneAnswer  = 15 * time.Microsecond
	bytesPerNanosecond = 4

	// Runs may lose the stake at first, and can save up to maxGain. Once they have lost that, the
	// anchor takes over for pauseFactor times the loss, and at least four times as long as last time.
	stake        = 200 * time.Microsecond
	maxGain      = 4 * time.Millisecond
	pauseFactor  = 20
	longestPause = 10 * time.Second

	warinessAfterStall = 20 * time.Millisecond

	// No more than a piece is left untaken, so the kernel has room for what goes back.
	pieceLen = 64 << 10

	// So many Writes that wait at once are a crowd, whose readers and writers both wake late.
	crowd = 3
)

// These count the process's Writes to raw readers' links: all, and those that are parked now.
var steps, awaiting atomic.Int32

// waryUntil follows a Write that has waited in vain. Its goroutine may be about to write to many
// more streams of the same reader, and must not wait on each.
var waryUntil atomic.Pointer[time.Time]

// isWary passes over a stream whose last wait has cost nothing.
func (s *Stream) isWary() bool {
	until := waryUntil.Load()
	return until != nil && !s.lockstep.free && time.Now().Before(*until) && !s.movesAreForced()
}

// lockstep is under wmu.
type lockstep struct {
	gain   time.Duration
	pause  time.Duration
	riseAt time.Time

	// These are about the last Write.
	began                  time.Time
	waited                 time.Duration // and has yet to be charged for it
	company                int32         // the Writes that were parked, with itself
	step                   int32
	alone                  bool   // no other stream has had one since its predecessor
	free                   bool   // its predecessor's wait was
	readAtStart, readAtEnd uint64 // by the program
}

func (l *lockstep) pauses() bool { return !l.riseAt.IsZero() && time.Until(l.riseAt) > 0 }

// beginStep comes before a Write to a raw reader's link. It finds out whether the last one's wait
// was free: it held up only a caller that needed the answer anyway, and had no other streams.
func (s *Stream) beginStep(leg *sdp.Leg) {
	l, now := &s.lockstep, time.Now()
	read, unread := leg.Reading()
	read += s.in.read.Load()
	answered := !unread && (read != l.readAtEnd || l.company >= crowd && read != l.readAtStart)
	step := steps.Add(1)
	l.alone, l.step = step == l.step+1, step
	if answered && l.alone {
		l.gain += worthOfLoneAnswer
	} else if answered && l.company > 0 {
		l.gain += worthOfAnswer
	}
	if l.free = answered && 4*time.Duration(l.company)*l.waited >= now.Sub(l.began); l.free {
		l.gain += l.waited / 4
	} else {
		l.gain -= l.waited
	}
	l.began, l.waited, l.readAtStart = now, 0, read
}

// endStep follows the wait for n bytes, and reports whether the run may go on.
func (s *Stream) endStep(leg *sdp.Leg, n int, since time.Time, taken bool) bool {
	l, now := &s.lockstep, time.Now()
	read, _ := leg.Reading()
	l.readAtEnd, l.waited = read+s.in.read.Load(), now.Sub(since)
	if !taken {
		l.gain, l.waited = l.gain-l.waited, 0
	} else if l.gain += worthOfWrite + time.Duration(n/bytesPerNanosecond); l.gain >= maxGain {
		l.gain, l.pause = maxGain, 0
	}
	if l.gain >= -stake || s.movesAreForced() {
		return taken
	}
	l.pause = min(max(4*l.pause, -pauseFactor*l.gain), longestPause)
	l.gain, l.waited, l.riseAt = 0, 0, now.Add(l.pause)
	return false
}

// firstPiece returns up to pieceLen of the bytes that follow skip, of which there must be some.
func firstPiece(bufs [][]byte, skip int) [][]byte {
	for ; skip >= len(bufs[0]); bufs = bufs[1:] {
		skip -= len(bufs[0])
	}
	if p := bufs[0][skip:]; skip > 0 || len(p) > pieceLen {
		return [][]byte{p[:min(len(p), pieceLen)]}
	}
	count := 0
	for room := pieceLen; count < len(bufs) && len(bufs[count]) <= room; count++ {
		room -= len(bufs[count])
	}
	return bufs[:count]
}

// writeInStep is writeSome for a raw reader's link. An error asks for the end of the run.
func (s *Stream) writeInStep(to route, bufs [][]byte, skip int) (int, error) {
	if s.isWary() {
		return 0, sdp.ErrLeft
	}
	l := &s.lockstep
	s.beginStep(to.leg)
	n, err := s.writeSome(to, firstPiece(bufs, skip), 0)
	since := time.Now()
	l.company = awaiting.Add(1)
	patient := l.free || l.company >= crowd || s.movesAreForced()
	taken := err == nil && to.leg.AwaitTaken(patient)
	if !taken && err == nil {
		waryUntil.Store(new(time.Now().Add(warinessAfterStall)))
	}
	if awaiting.Add(-1); !s.endStep(to.leg, n, since, taken) {
		return n, sdp.ErrLeft
	}
	return n, nil
}
