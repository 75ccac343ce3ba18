package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"time"

	"github.com/sdpnet/sdpnet/internal/move"
)

// If a remote link fails with bytes that may be lost, their writer puts a header on the
// anchor, and those bytes behind it. The header is the stream's marker and the link's
// offset of the first byte. Nothing else of ours is ever on the anchor once there is a link.
const (
	markerLen = 16
	headerLen = markerLen + 8

	// A marker is random but for its first byte, which no text has.
	markerStart = 0xF9

	// A header is written in one piece. If less of it has come than sureLen, and no
	// more for partialWait, those bytes are the program's.
	sureLen     = 4
	partialWait = time.Second
)

type marker [markerLen]byte

// A sighting is what the anchor had before the link's notes were taken in.
type sighting struct {
	count int
	ended bool
}

// tidy does the tasks that give the program nothing, and returns the next one. With
// reading set, it looks at the anchor for that task too. The caller holds rmu and mu.
func (s *Stream) tidy(reading bool) (task move.Task, seen sighting) {
	for s.machine.Life != move.Closed {
		if task = s.machine.Next(s.unread); task == move.Examine || task == move.Skip ||
			reading && task == move.ReadAnchor && (!s.machine.In.Plain() || s.machine.Broken) {
			seen = s.sightAnchor()
		}
		before := s.machine.In
		if s.takeNews(); s.machine.In == before && s.machine.Next(s.unread) == task {
			if s.doTask(task, seen); s.machine.In == before {
				break
			}
		}
		seen = sighting{}
	}
	s.closeIfDue()
	return task, seen
}

func (s *Stream) sightAnchor() sighting {
	if s.ending.reset {
		return sighting{ended: true}
	}
	if s.stopCountingPeeks(); s.machine.In.Before > 0 {
		s.countForeignReads()
	}
	n, err := s.socket.count()
	if anchorFailed(err) {
		s.hold(err)
		s.loseAnchor()
	}
	// After CloseRead the kernel gives an end of file that is none.
	return sighting{n, err != nil && !errors.Is(err, errWouldBlock) && (!errors.Is(err, io.EOF) || !s.in.shut)}
}

func (s *Stream) doTask(task move.Task, seen sighting) {
	switch {
	case task == move.FinishRun:
		s.in.had = s.leg.Counters().BytesReceived
		s.feed(move.Finished, 0)
	case task == move.Adopt:
		n := s.unread
		s.leg.Discard(n)
		s.history.wentBack.Received += uint64(n)
		s.feed(move.Adopted, n)
	case seen.ended:
		s.feed(move.AnchorEnded, 0)
	case seen.count == 0:
	case task == move.Skip:
		s.feed(move.Skipped, s.dropFromAnchor(min(seen.count, s.machine.In.Repeats)))
	case task == move.Examine:
		s.examine(seen.count)
	}
}

func (s *Stream) dropFromAnchor(n int) int {
	n = s.socket.discard(n)
	s.in.dropped += uint64(n)
	return n
}

// examine tells a header from the program's bytes, of which count have come.
func (s *Stream) examine(count int) {
	in := &s.in
	var header [headerLen]byte
	n := s.socket.peek(header[:min(count, headerLen)])
	switch {
	case !bytes.HasPrefix(in.marker[:], header[:min(n, markerLen)]):
		s.feed(move.SawNoHeader, 0)
	case n == headerLen:
		s.dropFromAnchor(headerLen)
		s.feed(move.SawHeader, countOf(in.had-binary.BigEndian.Uint64(header[markerLen:])))
	case s.socket.peerEnded():
		if n >= sureLen {
			s.dropFromAnchor(n)
		}
		s.feed(move.SawNoHeader, 0)
	case in.partialSince.IsZero():
		in.partialSince = time.Now()
		time.AfterFunc(partialWait, s.wakeReader)
		return
	case n >= sureLen || time.Since(in.partialSince) < partialWait:
		return
	default:
		s.feed(move.SawNoHeader, 0)
	}
	in.partialSince = time.Time{}
}

func (s *Stream) wakeReader() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reading.suspend(s.anchor.SetReadDeadline)
	s.review()
}

// addHeader is the writer's part, under mu.
func (s *Stream) addHeader() {
	o := &s.out
	from := s.leg.Counters().BytesSent - uint64(len(o.owed))
	o.owed = append(binary.BigEndian.AppendUint64(o.marker[:], from), o.owed...)
	o.headerLeft = headerLen
}
