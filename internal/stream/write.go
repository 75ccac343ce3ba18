package stream

import (
	"crypto/rand"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/link"
)

// anchorStep is the most that goes to the anchor between two chances to move up.
const anchorStep = 256 << 10

// outbound is the sending direction. Its next bytes go to link if that is set, and
// otherwise to the anchor, behind owed.
type outbound struct {
	link    *leg
	offset  uint64 // bytes given to the anchor
	owed    []byte // for the anchor: what a failed link may have lost
	finSent bool

	keeper

	shut atomic.Bool // Stream.writeShut, for a Write that has no need of mu
}

// Write is net.Conn's.
func (s *Stream) Write(p []byte) (int, error) {
	if l := s.shortcut.Load(); l != nil && l.carrier.TryWrite(p) {
		return len(p), nil
	}
	s.wmu.Lock()
	n, err := s.write(p)
	s.openShortcut()
	s.wmu.Unlock()
	return n, err
}

// openShortcut lets small Writes go straight to shared memory. It comes between
// two Writes, and the engine refuses the shortcut while it is busy with another or
// has ended our direction, so no Write can be split by one.
func (s *Stream) openShortcut() {
	if l := s.out.local.Load(); l != s.shortcut.Load() {
		s.shortcut.Store(l)
	}
}

func (s *Stream) write(p []byte) (n int, err error) {
	for {
		s.turn.Lock()
		k, err := s.writeStep(p[n:])
		s.turn.Unlock()
		if n += k; !errors.Is(err, errAgain) && (err != nil || n == len(p)) {
			return n, err
		}
	}
}

// WriteBuffers writes the buffers as one Write.
func (s *Stream) WriteBuffers(bufs [][]byte) (n int, err error) {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	defer s.openShortcut()
	if l := s.out.local.Load(); l != nil {
		// A link that has been left still takes no bytes without an error.
		if n, err = l.conn.WriteBuffers(bufs); err == nil && n > 0 {
			return n, nil
		}
	}
	// Gather small buffers, so that they cost one system call or one message.
	s.shortcut.Store(nil)
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	gathered, skip := scratch[:0], n
	send := func(p []byte) bool {
		var k int
		k, err = s.write(p)
		n += k
		return err == nil
	}
	for _, p := range bufs {
		sent := min(skip, len(p))
		p, skip = p[sent:], skip-sent
		if len(p) > cap(gathered)-len(gathered) && len(gathered) > 0 {
			if !send(gathered) {
				return n, err
			}
			gathered = gathered[:0]
		}
		if len(p) <= cap(gathered) {
			gathered = append(gathered, p...)
		} else if !send(p) {
			return n, err
		}
	}
	if len(gathered) > 0 {
		send(gathered)
	} else if n == 0 {
		err = s.interrupted(&s.writing)
	}
	return n, err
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

// writeStep sends some of p.
func (s *Stream) writeStep(p []byte) (n int, err error) {
	o := &s.out
	if err := s.refuseWrite(); err != nil {
		return 0, err
	}
	if s.invited.Load() && len(p) > 0 && len(o.owed) == 0 {
		s.moveUp()
	}
	l := o.link
	switch {
	case l == nil:
		return s.writeAnchor(p)
	case l.remote:
		s.beforeKeeping(l)
		n, err = l.conn.Write(p)
		s.keep(l, p[:n])
	default:
		n, err = l.conn.Write(p)
	}
	return n, s.linkWriteFailed(l, err)
}

// refuseWrite returns the error of a direction that has ended.
func (s *Stream) refuseWrite() error {
	if !s.out.shut.Load() && !s.failure.broken.Load() {
		return nil
	}
	if err := s.interrupted(&s.writing); err != nil {
		return err
	}
	return s.reportOr(syscall.EPIPE)
}

// linkWriteFailed turns the engine's error into the stream's.
func (s *Stream) linkWriteFailed(l *leg, err error) error {
	switch {
	case err == nil:
		return nil
	case s.out.shut.Load():
		return errAgain
	case errors.Is(err, os.ErrDeadlineExceeded):
		return err
	}
	s.leaveLink(l)
	return errAgain
}

func (s *Stream) writeAnchor(p []byte) (n int, err error) {
	o := &s.out
	if len(o.owed) > 0 {
		n, err = s.send(o.owed)
		if o.owed = o.owed[n:]; err != nil {
			return 0, err
		}
		s.tend()
		return 0, errAgain
	}
	n, err = s.send(p[:min(len(p), anchorStep)])
	if n > 0 {
		s.history.sent.Add(uint64(n))
		s.noteTraffic(n)
	}
	return n, err
}

// send writes to the socket.
func (s *Stream) send(p []byte) (int, error) {
	n, err := s.anchor.Write(p)
	s.out.offset += uint64(n)
	switch err = bare(err); {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = s.timedOut(&s.writing, s.anchor.SetWriteDeadline)
	case errors.Is(err, syscall.EPIPE):
		err = s.reportOr(err)
	}
	return n, err
}

// countForeignWrites adds to our offset what the program has written through the
// descriptor. The caller holds turn.
func (s *Stream) countForeignWrites() {
	if !s.exposed.Load() {
		return
	}
	if at, err := s.offsets(); err == nil && at.Open && at.Written > s.out.offset {
		s.history.sent.Add(at.Written - s.out.offset)
		s.out.offset = at.Written
	}
}

// moveUp moves the sending direction to the link that has invited it. If the link
// has no room to say so just now, the next step tries again.
func (s *Stream) moveUp() {
	o := &s.out
	s.countForeignWrites()
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.leg
	invited := l != nil && l.ready && l.invited && !l.outDone && !l.moved && !s.writeShut
	if !invited || o.link != nil {
		// A leg whose direction has ended is left by the Write that finds it so.
		s.invited.Store(invited)
		return
	}
	up := link.Note{Kind: noteUp, Offset: o.offset}
	rand.Read(up.Data[:markerLen])
	if !l.carrier.SendNote(up) {
		return
	}
	s.invited.Store(false)
	l.moved, l.offset, o.link = true, o.offset, l
	if l.remote {
		o.startKeeping(up.Data)
	} else {
		o.local.Store(l)
	}
	s.suspend(&s.writing, s.anchor.SetWriteDeadline)
	s.history.sending = l.transport
	s.movedUp(l)
}

// leaveLink takes the sending direction back to the anchor. The caller holds turn.
func (s *Stream) leaveLink(l *leg) {
	o := &s.out
	o.link = nil
	o.local.Store(nil)
	s.shortcut.Store(nil)
	s.mu.Lock()
	if l.remote {
		l.carrier.Cut(errLeft) // so that what the peer has acknowledged is final
	}
	s.review()
	resend := l.remote && !l.peerClosed
	l.outDone = true
	s.review()
	s.mu.Unlock()
	if resend {
		o.owed = o.resumeFrom(l.carrier.Acked())
	}
	o.stopKeeping()
	if l.remote {
		s.tend()
	}
}
