package stream

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/sdp"
)

// This file turns what the link and the anchor have to tell into events, and carries
// out the machine's actions. All of it runs under mu, unless it takes that itself.

var (
	errBreach = fmt.Errorf("the peer sent a note out of turn: %w", syscall.EPROTO)
	errCut    = errors.New("the TCP connection has gone on without it")
)

// feed gives the machine an event, and does what it asks.
func (s *Stream) feed(kind move.Kind, n int) {
	before := s.machine
	var actions move.Actions
	s.machine, actions = before.Step(move.Event{Kind: kind, N: n})
	if s.machine != before {
		s.publish(before)
	}
	if actions != 0 {
		s.carryOut(actions)
	}
}

// publish lets calls, timers and the kernel see the machine's state.
func (s *Stream) publish(before move.Machine) {
	m := s.machine
	open := m.Life == move.Open
	s.linkless.Store(open && m.Link == move.NoLink && m.AnchorIsStream() && !s.policy.down)
	s.untidy.Store(!open || m.In.Recall == move.Late || m.In.Phase == move.RunOver || m.In.Phase == move.NoRun && !m.In.Plain())
	if m.In != before.In || m.Life != before.Life || m.Broken != before.Broken {
		s.publishReceiving(before.In)
	}
	s.publishSending()
	s.markLinger()
	s.watch.want(s.socket, m.In.Phase == move.InRun || m.In.Unsure || m.In.Repeats > 0, m.Out.Phase == move.Repeating)
	s.wakeWaiters()
}

func (s *Stream) publishReceiving(before move.Receiver) {
	m := s.machine
	fromLink := m.Life == move.Open && m.Next(1) == move.ReadLink
	settled := fromLink && m.In.Phase == move.InRun && m.In.Recall == move.NotAsked && !m.In.Lying
	if s.leg != nil {
		s.leg.AllowReads(fromLink)
	}
	if settled {
		s.readFrom.Store(s.leg)
	} else {
		s.readFrom.Store(nil)
	}
	if settled || s.in.blocked || m.Broken {
		s.reading.suspend(s.anchor.SetReadDeadline)
	}
	if m.In.Recall == move.Asked && before.Recall != move.Asked {
		s.awaitAnswer()
	}
	// An answer that is late may be so because the peer has given up a remote link.
	if s.leg != nil && m.In.Recall == move.Late {
		s.leg.SetKeepAlive(maxSilence)
	} else if s.leg != nil && before.Recall == move.Late {
		s.leg.SetKeepAlive(0)
	}
}

func (s *Stream) publishSending() {
	m := s.machine
	s.toAnchor.Store(m.Link == move.Live && m.Out.Phase == move.OnAnchor && m.MayWrite())
	var to, toRaw *sdp.Leg
	if settled := m.Out.Phase == move.OnLink && !s.exposure.checksWrites(); settled && m.Out.Raw {
		toRaw = s.leg
	} else if settled {
		to = s.leg
	}
	s.writeTo.Store(to)
	s.writeToRaw.Store(toRaw)
	if s.leg != nil {
		s.leg.KeepSent(m.Out.Raw && m.Out.Phase >= move.OnLink && m.Out.Phase <= move.Fetching)
	}
}

func (s *Stream) carryOut(actions move.Actions) {
	for a := move.StopWrites; a <= actions && a != 0; a <<= 1 {
		switch a & actions {
		case move.StopWrites:
			s.leg.StopWrites()
		case move.SendDown:
			s.leg.PostNote(link.Down(uint64(s.downReason()), s.machine.Out.TakesBack))
		case move.Fetch:
			s.leg.Fetch(s.machine.Out.Raw)
		case move.SendBack:
			s.leg.PostNote(link.Note{Kind: link.NoteBack, Offset: uint64(len(s.out.owed))})
		case move.AddHeader:
			s.addHeader()
		case move.DropUnread:
			n := s.leg.Discard(math.MaxInt)
			s.history.wentBack.Received += uint64(n)
			s.unread, s.in.forgone = 0, n > 0
		case move.DropOwed:
			s.out.owed = nil
		case move.SendYield:
			s.leg.PostNote(link.Note{Kind: link.NoteYield})
		case move.SendRecall:
			s.leg.PostNote(link.Note{Kind: link.NoteRecall, Offset: uint64(s.recallReason())})
			s.history.receiving = tcp
		case move.SendFIN:
			if s.machine.Link == move.Live && !s.remote {
				s.leg.PostNote(link.Note{Kind: link.NoteShut})
			}
			s.out.shutError = bare(s.anchor.CloseWrite())
		case move.CutLink:
			s.leg.Cut(errCut)
		case move.PartLink:
			s.leg.Part()
		case move.Blame:
			s.failure = errBreach
		case move.Break:
			s.failure, s.out.owed = cmp.Or(s.failure, error(syscall.ECONNRESET)), nil
			s.writing.suspend(s.anchor.SetWriteDeadline)
		case move.ResetAnchor:
			s.reset()
		}
	}
}

// onChange is called by the engine and by timers.
func (s *Stream) onChange() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	s.wakeWaiters()
}

// review does all that can be done without waiting. If a Read is under way, the
// receiving direction is left to that.
func (s *Stream) review() {
	s.takeNews()
	switch {
	case s.machine.In.Plain():
		s.closeIfDue()
	case s.rmu.TryLock():
		s.tidy(false)
		s.rmu.Unlock()
	}
}

// takeNews brings the machine up to date with the link, and the sending direction with
// the machine.
func (s *Stream) takeNews() {
	for s.machine.Life != move.Closed {
		before := s.machine
		if s.leg != nil {
			s.hearLink()
		}
		// Notes that were sent just now are not among those confirmed.
		if s.machine == before {
			s.advanceSending()
		}
		if s.machine.Broken && (s.machine.In.Phase == move.AtGap || s.socket.waiting() == 0) {
			s.reset()
		}
		if s.machine.MayRelease() {
			s.release()
		}
		if s.machine == before {
			break
		}
	}
	s.tendStranded()
}

func (s *Stream) hearLink() {
	news := s.leg.News()
	s.unread, s.confirmed = news.Unread, news.Confirmed && !news.Ended
	if s.machine.Link == move.Live {
		for _, n := range news.Notes {
			s.takeNote(n)
		}
	}
	if news.Lay && s.machine.Life == move.Open {
		s.onBytesLying()
	}
	if !news.Ended || s.machine.Link != move.Live {
		return
	}
	switch {
	case errors.Is(news.Err, syscall.EPROTO):
		s.feed(move.LinkFailed, 0)
		s.feed(move.Breached, 0)
		s.failure = news.Err
	case news.Unread > 0 && s.machine.In.Phase == move.Inviting:
		s.feed(move.LinkFailed, 0)
		s.feed(move.Breached, 0) // bytes have followed an Up that came too late
	case news.DiedUnread:
		s.feed(move.PeerDiedUnread, 0)
		if s.in.peerShut && s.socket.peerEnded() {
			s.failure = nil // after a FIN, TCP shows a reset only to writers, as EPIPE
		}
	case news.Parted:
		s.feed(move.LinkParted, 0)
	default:
		s.recordFailure(news.Err)
		s.feed(move.LinkFailed, 0)
	}
}

// takeNote ignores a kind that it does not know.
func (s *Stream) takeNote(n link.Note) {
	switch n.Kind {
	case link.NoteReady:
		s.exposure.peerWatches = n.Offset != 0
		s.recordInvitation()
		s.feed(move.GotReady, int(n.Offset&readyRaw))
	case link.NoteRecall:
		s.policy.beating, s.policy.recalled = false, true
		s.recordRecall(reason(n.Offset))
		s.checkBypass()
		s.feed(move.GotRecall, 0)
	case link.NoteUp:
		s.in.runAt, s.in.marker = n.Offset, marker(n.Data[:])
		s.recordUp(&s.history.receiving)
		s.feed(move.GotUp, countOf(n.Offset-s.in.offset()))
	case link.NoteDown:
		s.recordDown(reason(n.Offset))
		s.feed(move.GotDown, int(n.Data[0]))
	case link.NoteBack:
		s.feed(move.GotBack, countOf(n.Offset))
	case link.NoteYield:
		s.feed(move.GotYield, 0)
	case link.NoteShut:
		s.in.peerShut = true
	}
}

// countOf turns a distance that the peer has a say in into a count, or into -1.
func countOf(n uint64) int {
	if n >= 1<<31 {
		return -1
	}
	return int(n)
}

// release gives back a link that has ended.
func (s *Stream) release() {
	leg, failed := s.leg, s.machine.Link == move.Failed
	s.history.retire(leg)
	s.leg, s.unread = nil, 0
	s.feed(move.Released, 0)
	leg.Close()
	switch {
	case s.machine.Life != move.Open:
	case failed && !s.machine.Broken:
		go s.config.Pairing.LinkEnded(true)
	default:
		go s.config.Pairing.Stop()
	}
}

// onAnchorEvent is called when something has happened to the anchor that no call of
// the program may be there to see.
func (s *Stream) onAnchorEvent() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	failed, hungUp := s.socket.trouble()
	if s.machine.Link != move.Live || !failed && !hungUp && s.machine.In.Phase != move.InRun {
		return
	}
	at, err := s.offsets()
	s.takeNews() // whatever the peer said before it used the anchor
	switch {
	case err != nil:
	case at.Ended && at.PeerEnded && (failed || s.machine.Out.End != move.Sent):
		s.loseAnchor()
	case at.PeerEnded || at.Arrived > s.in.runAt:
		s.feed(move.Stirred, 0)
	}
	s.review()
}

// loseAnchor is for one that has failed. A remote link takes a while to end, and no Write
// may succeed on it meanwhile.
func (s *Stream) loseAnchor() {
	s.policy.anchorLost = true
	s.feed(move.AnchorFailed, 0)
	if s.machine.Out.Phase == move.OnLink {
		s.feed(move.Leave, 0)
	}
}

// anchorGave comes before the program gets an error from the anchor, so that its next
// call does not get ahead of the watch. It takes mu itself.
func (s *Stream) anchorGave(err error) {
	if anchorFailed(err) && !s.linkless.Load() {
		s.onAnchorEvent()
	}
}

// await drops mu until the stream changes, or until limit unless that is zero.
func (s *Stream) await(limit time.Time) {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	changed := s.changed
	var expired <-chan time.Time
	if !limit.IsZero() {
		expired = time.After(time.Until(limit))
	}
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-changed:
	case <-expired:
	}
}

// awaitUntil reviews until done holds, and reports whether that was within limit.
func (s *Stream) awaitUntil(limit time.Duration, done func() bool) bool {
	for end := time.Now().Add(limit); ; s.await(end) {
		if s.review(); done() || !time.Now().Before(end) {
			return done()
		}
	}
}

// awaitReader is awaitUntil for something that the peer's Reads bring about, which tell nobody.
func (s *Stream) awaitReader(limit time.Duration, done func() bool) {
	for end := time.Now().Add(limit); !done() && time.Now().Before(end); {
		s.awaitUntil(time.Millisecond, done)
	}
}

func (s *Stream) wakeWaiters() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}
