package stream

import (
	"errors"
	"io"
	"math"
	"os"
	"slices"
	"sync/atomic"
)

// inbound is the receiving direction. Its next bytes are those in ready, and then
// those of link if that is set, or else those of ahead and the anchor.
type inbound struct {
	ready []byte // the stream's, taken ahead of the program
	link  *leg
	ahead []byte // the anchor's, taken before we knew that something else comes first

	fetched  uint64      // bytes taken from the anchor, those in ahead included
	resuming *resumption // the anchor's next bytes repeat a failed link's
	ended    bool        // nothing more is the stream's, whatever the anchor gives
	leftLink bool        // the anchor has given nothing since a link ended

	held atomic.Int64 // len(ready) + len(ahead) after the last step, for those without rmu
}

// offset is the place on the anchor of the next byte that we have not dealt with.
func (in *inbound) offset() uint64 { return in.fetched - uint64(len(in.ahead)) }

func (in *inbound) publish() { in.held.Store(int64(len(in.ready) + len(in.ahead))) }

// Read is net.Conn's.
func (s *Stream) Read(p []byte) (n int, err error) {
	s.rmu.Lock()
	switch in := &s.in; {
	case len(p) == 0:
		if err = s.interrupted(&s.reading); errors.Is(err, os.ErrDeadlineExceeded) {
			err = nil
		}
	case len(in.ready) > 0:
		if err = s.interrupted(&s.reading); err == nil {
			n = copy(p, in.ready)
			s.consumeReady(n)
		}
	case in.link != nil && !in.link.remote:
		if n, err = in.link.conn.Read(p); err == nil {
			break
		}
		fallthrough
	default:
		n, err = s.read(p, true)
	}
	s.rmu.Unlock()
	return n, err
}

func (s *Stream) consumeReady(n int) {
	in := &s.in
	if in.ready = in.ready[n:]; len(in.ready) == 0 {
		in.ready = nil
	}
	in.publish()
}

// read reads what follows in.ready. With an empty p it takes in only bytes that
// are not the stream's.
func (s *Stream) read(p []byte, wait bool) (n int, err error) {
	in := &s.in
	for err = errAgain; errors.Is(err, errAgain); {
		switch {
		case in.link != nil:
			n, err = s.readLink(in.link, p, wait)
		case in.ended:
			if err = s.interrupted(&s.reading); err == nil && len(p) > 0 {
				err = s.reportOr(io.EOF)
			}
		case in.resuming != nil:
			err = s.skipRepeated(wait)
		default:
			n, err = s.readAnchor(p, wait)
		}
	}
	if in.held.Load() != 0 || len(in.ahead) > 0 {
		in.publish()
	}
	return n, err
}

// catchUp takes in the bytes that are not the stream's, for a program that is not
// reading. One that is reading does so by itself.
func (s *Stream) catchUp() {
	if s.rmu.TryLock() {
		_, _ = s.read(nil, false) // errors stay for the program
		s.rmu.Unlock()
	}
}

func (s *Stream) readLink(l *leg, p []byte, wait bool) (int, error) {
	if !wait {
		if st := l.carrier.State(); !st.Unread && (st.EOF || st.Gone) {
			return 0, s.afterLink(l)
		} else if !st.Unread || len(p) == 0 {
			return 0, errWouldBlock
		}
	}
	n, err := l.conn.Read(p)
	if err != nil {
		return 0, s.linkReadFailed(l, err)
	}
	if s.linger.set.Load() {
		s.tendIfFree() // the message may have acknowledged ours
	}
	return n, nil
}

func (s *Stream) linkReadFailed(l *leg, err error) error {
	if stop := s.interrupted(&s.reading); stop != nil {
		return stop
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return s.afterLink(l)
}

// afterLink decides what follows the link's last byte.
func (s *Stream) afterLink(l *leg) error {
	in := &s.in
	s.mu.Lock()
	defer s.mu.Unlock()
	switch st := l.carrier.State(); {
	case st.Unread:
		return errAgain
	case !st.EOF && !st.Gone:
		return io.EOF // after CloseRead
	case l.remote && !st.EOF:
		in.resuming = newResumption(l, st.Err)
	default:
		in.ended, l.inDone = l.remote, true
	}
	in.link, in.leftLink = nil, true
	s.review()
	return errAgain
}

func (s *Stream) readAnchor(p []byte, wait bool) (int, error) {
	in := &s.in
	if s.guarded.Load() {
		room, err := s.lookAhead()
		if err != nil {
			return 0, err
		}
		p = p[:min(uint64(len(p)), room)]
	}
	if len(p) == 0 {
		return 0, errWouldBlock
	}
	n, err := s.fetch(p, wait)
	if s.guarded.Load() {
		// The peer may have moved while we waited, and even have come back.
		room, l := s.untilMove(n)
		if uint64(n) > room {
			in.ahead = slices.Concat(p[room:n], in.ahead)
			n = int(room)
		}
		if n == 0 && room == 0 {
			if anchorFailed(err) {
				s.hold(err)
			}
			return 0, errAgain
		}
		if l != nil && errors.Is(err, io.EOF) {
			return 0, s.awaitMove(l, wait)
		}
	}
	switch {
	case n > 0:
		s.history.received.Add(uint64(n))
		s.noteTraffic(n)
		if in.leftLink {
			in.leftLink = false
			s.receivingMovedDown()
		}
	case errors.Is(err, io.EOF):
		in.ended = s.failure.broken.Load()
		err = s.reportOr(err)
	}
	return n, err
}

// lookAhead returns how many of the anchor's next bytes are the stream's, as far
// as we know. If there are none, it deals with what comes first.
func (s *Stream) lookAhead() (uint64, error) {
	if room, _ := s.untilMove(0); room > 0 {
		return room, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.leg; l != nil && !l.inDone {
		s.in.link = l
	}
	return 0, errAgain
}

// untilMove returns the distance to the peer's move, from the start of the last
// fetch, which gave n bytes. If the peer may yet tell of a move that came before
// what the anchor shows now, it returns the link on which it would.
func (s *Stream) untilMove(n int) (room uint64, unsure *leg) {
	in := &s.in
	if s.exposed.Load() {
		if at, err := s.offsets(); err == nil && at.Read > in.fetched {
			s.history.received.Add(at.Read - in.fetched)
			in.fetched = at.Read
		}
	}
	from := in.offset() - uint64(n)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	switch l := s.leg; {
	case l == nil || l.inDone || !l.ready:
	case !l.peerMoved && l.remote && !s.readShut:
		return math.MaxUint64, l
	case !l.peerMoved:
	case from <= l.peerOffset:
		return l.peerOffset - from, nil
	case l.remote:
		// The news came after the bytes that the peer has sent again in its place.
		l.inDone = true
		l.carrier.Cut(errPeerMovedDown)
		s.review()
	default:
		s.breach(l, "the peer moved at an offset that has been read")
	}
	return math.MaxUint64, nil
}

// awaitMove is for the end of the anchor, which may have overtaken the link.
func (s *Stream) awaitMove(l *leg, wait bool) error {
	l.probe(true)
	if !wait {
		return errWouldBlock
	}
	_, err := l.conn.Drain(func([]byte) int { return 0 })
	if stop := s.interrupted(&s.reading); stop != nil {
		return stop
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return errAgain
}

// fetch takes the anchor's next bytes. A broken stream ends with those that have
// arrived.
func (s *Stream) fetch(p []byte, wait bool) (n int, err error) {
	in := &s.in
	if len(in.ahead) == 0 {
		return s.receive(p, wait)
	}
	if wait {
		if err := s.interrupted(&s.reading); err != nil {
			return 0, err
		}
	}
	n = copy(p, in.ahead)
	if in.ahead = in.ahead[n:]; len(in.ahead) == 0 {
		in.ahead = nil
	}
	return n, nil
}

// receive reads the socket.
func (s *Stream) receive(p []byte, wait bool) (n int, err error) {
	switch broken := s.failure.broken.Load(); {
	case broken:
		if err = s.interrupted(&s.reading); err == nil {
			if n, err = receiveNow(s.raw, p); err != nil {
				err = io.EOF
			}
		}
	case !wait:
		n, err = receiveNow(s.raw, p)
	default:
		n, err = s.anchor.Read(p)
		if err = bare(err); errors.Is(err, os.ErrDeadlineExceeded) {
			err = s.timedOut(&s.reading, s.anchor.SetReadDeadline)
		}
	}
	s.in.fetched += uint64(n)
	return n, err
}

// fetchAhead adds to in.ahead up to n bytes that may not be the stream's. An error
// of the anchor is held for the program, and counts as its end.
func (s *Stream) fetchAhead(n int, wait bool) error {
	in := &s.in
	have := len(in.ahead)
	buf := slices.Grow(in.ahead, n)[:have+n]
	n, err := s.receive(buf[have:], wait)
	in.ahead = buf[:have+n]
	if anchorFailed(err) {
		s.hold(err)
		return io.EOF
	}
	return err
}
