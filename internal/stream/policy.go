package stream

import (
	"crypto/rand"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/move"
)

// This file chooses among the moves that the machine allows. No choice here can change a
// byte. All of it runs under mu, unless it says otherwise.

const (
	// A run on the link ends once the anchor has been silent for maxSilence, so that
	// firewalls and NAT see the connection live. Then up to beatLen bytes take the anchor.
	maxSilence = time.Second
	beatLen    = 16 << 10

	// Writes that are further apart than this would not pay for a run's notes.
	maxWriteGap = 250 * time.Millisecond

	// Bytes go back to the anchor once they have lain unread for so long: soon if the
	// program may be waiting on the descriptor, or if our kernel is all that would tell
	// a remote peer of our death.
	shortPatience = 10 * time.Millisecond
	longPatience  = 100 * time.Millisecond

	// The direction then stays there for firstPause, and four times as long after each
	// run of which no Read took a byte. A program that polls a descriptor which it has kept
	// thus loses less than a twentieth of its time.
	firstPause = 250 * time.Millisecond
	lastPause  = 5 * time.Minute

	// answerWait is how long a call waits for the peer's process to answer a note.
	answerWait = 50 * time.Millisecond

	// On RDMA each Write costs a round trip, so TCP is faster for a stream of small ones
	// that nothing answers. Such a Write adds one to a score and any other takes off
	// oneWayRelief. The stream is one-way from oneWayScore until the score is zero again.
	smallWrite   = 4 << 10
	oneWayScore  = 32
	oneWayRelief = 8
)

type policy struct {
	down       bool // an operator has said so
	anchorLost bool

	inviteAt     time.Time
	pause        time.Duration
	readAtInvite uint64 // of the link's bytes
	answerDue    time.Time

	lastOnAnchor time.Time // of our Writes
	beat         *time.Timer
	beating      bool // the last run has ended only for the anchor's sake

	recalled       bool   // the peer has, since our last run began
	widened        bool   // the send buffer
	progressAtWait uint64 // the reader's, at the last awaitDrain

	score  int  // under wmu
	oneWay bool // likewise
}

// A reason is the Offset of a Down or a Recall. It serves the peer's status and spares it waits.
type reason uint64

const (
	forNow        reason = iota
	forBeat              // the next run follows at once
	forShutdown          // our FIN follows
	forLying             // bytes have lain unread, and the program has had the descriptor
	forDescriptor        // for good
	forOperator
)

func (s *Stream) downReason() reason {
	switch {
	case !s.machine.MayWrite():
		return forShutdown
	case s.policy.beating:
		return forBeat
	}
	return forNow
}

func (s *Stream) recallReason() reason {
	switch {
	case s.policy.down:
		return forOperator
	case s.machine.Life != move.Open:
		return forShutdown
	case s.exposure.pinned || s.exposure.detaching > 0:
		return forDescriptor
	case s.exposure.exposed && s.exposure.controls == 0 && s.unread > 0:
		return forLying
	}
	return forNow
}

func (s *Stream) movesAreForced() bool { return s.config.Settings.Moves != config.MoveWhenLively }

// keepsToAnchor reports whether no run may begin, in either direction.
func (s *Stream) keepsToAnchor() bool {
	e := &s.exposure
	return s.policy.down || s.policy.anchorLost || e.pinned || e.controls > 0 || e.detaching > 0
}

// wantsLink reports whether the pairing should hear of traffic on the anchor.
func (s *Stream) wantsLink() bool { return s.machine.Link != move.Live && !s.policy.down }

func (s *Stream) answerWait() time.Duration {
	if s.leg == nil {
		return answerWait
	}
	return answerWait * s.leg.Pace()
}

// The Offset of a Ready says what the reader's program may do with its descriptor.
const (
	readyExposed = 1
	readyRaw     = 2
)

func (s *Stream) wantsRun() bool {
	return s.machine.MayInvite() && !s.in.shut && !s.exposure.polled && !time.Now().Before(s.policy.inviteAt) && !s.hasHabit()
}

// invite lets the peer begin a run, if that is due. Only a Read does so, since a program
// that reads its descriptor instead must find everything there. The caller holds rmu too.
func (s *Stream) invite() bool {
	if s.keepsToAnchor() || !s.wantsRun() {
		return false
	}
	if s.checkCopied(); s.mayBePolled() {
		return false
	}
	ready := link.Note{Kind: link.NoteReady}
	if s.exposure.raw {
		ready.Offset = readyRaw
		s.leg.OpenClaims()
	} else if s.exposure.exposed {
		ready.Offset = readyExposed
	}
	if s.countForeignReads(); !s.machine.MayInvite() || s.exposure.pinned || !s.leg.SendNote(ready) {
		return false
	}
	s.in.had = s.leg.Counters().BytesReceived
	s.policy.readAtInvite = s.in.had
	s.feed(move.Invited, int(ready.Offset&readyRaw))
	return true
}

func (s *Stream) setPatience() {
	if s.exposure.exposed || s.remote {
		s.leg.SetPatience(shortPatience)
	} else {
		s.leg.SetPatience(longPatience)
	}
}

func (s *Stream) onBytesLying() {
	m, p := s.machine, &s.policy
	if s.socket.waiting() > m.In.Before {
		return // the anchor has later bytes, so the kernel knows that some are unread
	}
	if m.In.Recall == move.NotAsked && m.Link == move.Live {
		if s.leg.Counters().BytesReceived > p.readAtInvite {
			p.pause = 0
		}
		p.pause = min(max(4*p.pause, firstPause), lastPause)
		p.inviteAt = time.Now().Add(p.pause)
		s.checkPollers()
		s.recordOwnRecall()
		s.exposure.doubtedAt = time.Now() // the program may have used a descriptor that it kept
	}
	s.feed(move.Lay, 0)
}

// awaitAnswer lets Reads go on if the peer is slow to answer a recall.
func (s *Stream) awaitAnswer() {
	wait := s.answerWait()
	s.policy.answerDue = time.Now().Add(wait)
	time.AfterFunc(wait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.review(); !time.Now().Before(s.policy.answerDue) {
			s.feed(move.Overdue, 0)
			s.tendStranded()
		}
	})
}

// rise begins a run on the link, if that is due. The caller holds wmu too.
func (s *Stream) rise() bool {
	p, o := &s.policy, &s.out
	if !s.machine.MayRise() || s.keepsToAnchor() || p.oneWay {
		return false
	}
	silence := time.Since(p.lastOnAnchor)
	if silence >= maxSilence || silence >= maxWriteGap && !s.movesAreForced() {
		return false
	}
	if s.lockstep.pauses() || s.machine.Out.Raw && s.isWary() {
		return false
	}
	if s.isClogged() {
		return false
	}
	if s.checkOffsets(); !s.machine.MayRise() {
		return false
	}
	if o.marker[0] == 0 {
		rand.Read(o.marker[1:])
		o.marker[0] = markerStart
	}
	up := link.Note{Kind: link.NoteUp, Offset: o.offset()}
	if copy(up.Data[:], o.marker[:]); !s.leg.SendNote(up) {
		return false
	}
	if p.beating, p.recalled = false, false; p.beat == nil {
		p.beat = time.AfterFunc(maxSilence-silence, s.onSilence)
	} else {
		p.beat.Reset(maxSilence - silence)
	}
	s.writing.suspend(s.anchor.SetWriteDeadline)
	s.socket.ackAtOnce()
	s.recordUp(&s.history.sending)
	s.feed(move.Rose, 0)
	return true
}

// countOneWay counts a Write of n bytes. The caller holds only wmu.
func (s *Stream) countOneWay(n int) {
	if !s.remote || n == 0 {
		return
	}
	p := &s.policy
	heard := s.in.heard.Load() && s.in.heard.Swap(false)
	if heard || n >= smallWrite {
		p.score = max(p.score-oneWayRelief, 0)
	} else {
		p.score = min(p.score+1, oneWayScore)
	}
	p.oneWay = p.score == oneWayScore || p.oneWay && p.score > 0
}

// staysDown lets a Write go round the machine while no run is due. The caller holds only wmu.
func (s *Stream) staysDown() bool {
	return s.toAnchor.Load() && (s.policy.oneWay || s.lockstep.pauses())
}

// SetDown makes a Stream a status.Anchored. It takes mu itself.
func (s *Stream) SetDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Life != move.Open || s.policy.down == down {
		return
	}
	s.policy.down, s.policy.inviteAt = down, time.Time{}
	s.publish(s.machine)
	if down {
		s.recordOwnRecall()
		s.quitLink()
	}
}

// quitLink ends the runs of both directions.
func (s *Stream) quitLink() {
	s.leave()
	s.history.sending, s.history.receiving = tcp, tcp
	s.feed(move.Recall, 0)
	s.review()
}
