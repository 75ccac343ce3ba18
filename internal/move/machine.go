package move

// Machine is the state of one end of a stream. The zero value is a new stream: both
// directions are on the anchor, and there is no link.
type Machine struct {
	Link   Link
	Remote bool // the link, or the last one, leads to another host
	Life   Life
	Heir   bool // the program closes after it has had the descriptor, so a copy may live on
	Broken bool // bytes were lost or the peer broke the protocol, so the stream ends in an error

	Out Sender
	In  Receiver
}

// Link is the state of the stream's link.
type Link uint8

// The states of a link. One that has ended is kept until its bytes have been read.
const (
	NoLink Link = iota
	Live
	Failed // it was cut, or the peer died
	Parted // one end closed it, and the other is sure to know that
)

// Life is how far the program's Close has come.
type Life uint8

// The steps of a Close.
const (
	Open      Life = iota
	Leaving        // both directions are coming off the link
	Parting        // the link is being closed, and what is owed goes to the anchor
	Lingering      // the anchor may yet bring repeated bytes, which a closed socket would answer with a reset
	Closed
)

// Step returns the state after e, and what the caller must do about it.
func (m Machine) Step(e Event) (Machine, Actions) {
	s := step{Machine: m}
	if m.Life == Closed {
		return m, 0
	}
	switch {
	case e.Kind < firstReceiving:
		s.sendingEvent(e)
	case e.Kind < firstShared:
		s.receivingEvent(e)
	default:
		s.sharedEvent(e)
	}
	s.advanceSending()
	s.advanceClose()
	return s.Machine, s.actions
}

// step is a Machine in the middle of a Step.
type step struct {
	Machine
	actions Actions
}

func (s *step) do(a Actions) { s.actions |= a }

// tell sends a note, if there is still a link to carry it.
func (s *step) tell(note Actions) {
	if s.Link == Live {
		s.do(note)
	}
}

func (s *step) sharedEvent(e Event) {
	switch e.Kind {
	case AttachedLocal, AttachedRemote:
		s.Link, s.Remote = Live, e.Kind == AttachedRemote
	case LinkFailed:
		s.linkEnded(Failed)
	case LinkParted:
		s.linkEnded(Parted)
	case PeerDiedUnread:
		// Once a raw reader's bytes have gone back, it may have read them from the anchor.
		if s.linkEnded(Failed); !s.Out.Raw || s.Out.Phase == OnLink || s.Out.Phase == Stopping {
			s.breakOff()
		}
	case Released:
		s.Link, s.Out.Permit, s.Out.TakesBack, s.In.Inherited = NoLink, Uninvited, false, s.In.Unsure
		s.change(Passing, OnAnchor)
	case Breached:
		s.breach()
	case AnchorFailed:
		s.cut()
	case Close, CloseWithHeir:
		s.Life, s.Heir = Leaving, e.Kind == CloseWithHeir
		if s.Heir {
			s.recall()
		}
	case Tidied:
		s.finishClose()
	case GaveUp:
		s.giveUpClose()
	}
}

func (s *step) linkEnded(how Link) {
	s.Link = how
	s.receivingLostLink()
}

func (s *step) cut() {
	if s.Link == Live {
		s.do(CutLink)
	}
}

// breakOff ends the stream with an error, once Read has given the bytes that it can.
func (s *step) breakOff() {
	if !s.Broken {
		s.Broken = true
		s.cut()
		s.do(Break)
	}
}

// breach is for a note that an honest peer could not have sent.
func (s *step) breach() {
	s.do(Blame)
	s.stopAtGap()
}

// MayRelease reports whether neither direction needs the link that has ended.
func (m Machine) MayRelease() bool {
	return m.Link > Live && !m.In.hasRun() && m.Out.settled()
}

// MayAttach reports whether the stream can take a new link.
func (m Machine) MayAttach() bool {
	return m.Link == NoLink && m.Life == Open && !m.Broken && m.Out.Phase == OnAnchor
}

// ResetsOnExit reports whether the death of this process must reset the peer. The
// kernel would otherwise send a FIN, as it knows nothing of the bytes concerned.
func (m Machine) ResetsOnExit() bool {
	return m.Broken || m.In.Lying || m.Out.Debt == Counted
}

// AnchorIsStream reports whether the socket alone is the rest of the stream, so that
// it can be handed on.
func (m Machine) AnchorIsStream() bool {
	return !m.Broken && m.In.Plain() && m.Out.settled()
}

func (s *step) advanceClose() {
	if s.Life != Leaving || s.Out.Phase == Stopping || s.Out.Raw && s.Link == Live && s.Out.Phase != OnAnchor {
		return
	}
	// No FIN follows if there is an heir, so either end may need its unread bytes back.
	if s.Heir && (s.In.Recall == Asked || s.Out.Phase != OnAnchor && s.Out.Phase != Repeating) {
		return
	}
	s.Life = Parting
	if s.Link == Live {
		s.do(PartLink)
	}
}

// finishClose decides how the anchor ends, once the link has.
func (s *step) finishClose() {
	if s.Life < Parting || s.Link == Live {
		return
	}
	expectsRepeats := s.In.Unsure || s.In.Repeats > 0
	switch {
	case s.Broken, s.In.hasRun():
		s.closeAnchor(ResetAnchor)
	case s.Out.Phase == Repeating && (s.Heir || s.Out.Debt == Counted):
		// The peer needs these bytes.
	case !expectsRepeats:
		s.closeAnchor(0)
	case s.Life == Parting:
		s.Life, s.Out = Lingering, Sender{End: Sent}
		s.do(SendFIN)
	}
}

// giveUpClose ends the lingering once the peer has our FIN, after which a reset costs it
// nothing. An heir needs that reset, as it would take repeats for the stream.
func (s *step) giveUpClose() {
	if s.Life == Lingering && !s.Heir {
		s.closeAnchor(0)
	} else {
		s.closeAnchor(ResetAnchor)
	}
}

func (s *step) closeAnchor(first Actions) {
	s.Life = Closed
	s.do(first | CloseAnchor)
}
