package move

// Receiver is the state of the receiving direction. Its next bytes are Before bytes
// of the anchor, then the run's, then perhaps a header, then Repeats bytes of the
// anchor that the run had too, and then the rest of the anchor.
type Receiver struct {
	Phase  ReceivePhase
	Recall RecallStep

	Before  int
	Unsure  bool // a header may follow the run
	Repeats int

	// Inherited says that the run was on an earlier link.
	Inherited bool

	// Lying says that a remote peer's bytes are unread, and not in our kernel.
	Lying bool

	// Raw says that the program may read its descriptor at any time. Nothing may then pass
	// unread bytes on the link, so the end of each run counts as a recall, and just the bytes that
	// were not taken by then come again. It is for one host.
	Raw bool

	// Forsaken says that a raw reader has left a run without waiting for the answer to its recall.
	// Whatever it has not read comes again on the anchor, so the link's notes no longer matter.
	Forsaken bool
}

// ReceivePhase is what we know of the peer's run. There is at most one that has
// not been read, since each needs a Ready of its own.
type ReceivePhase uint8

// The phases of a Receiver.
const (
	NoRun    ReceivePhase = iota
	Inviting              // Ready has been sent, so Up may come
	InRun
	RunOver // all of its bytes have arrived
	AtGap   // bytes are missing, so no later ones are given
)

// RecallStep is how far a recall has come.
type RecallStep uint8

// The steps of a recall.
const (
	NotAsked RecallStep = iota
	Asked               // Read leaves the link's bytes alone, as they may come again
	Late                // Read takes them all the same
	Answered            // what went back is with the peer's kernel, and no run follows
)

func (r Receiver) hasRun() bool { return r.Phase == InRun || r.Phase == RunOver }

// Recalling reports whether the peer has yet to answer a recall.
func (r Receiver) Recalling() bool { return r.Recall == Asked || r.Recall == Late }

// Plain reports whether whatever the anchor gives is the stream's next bytes. Only
// Invited changes that.
func (r Receiver) Plain() bool {
	return r.Phase == NoRun && !r.Recalling() && !r.Unsure && r.Repeats == 0
}

// MayInvite reports whether a Read may ask for a run on the link.
func (m Machine) MayInvite() bool {
	return m.Link == Live && m.Life == Open && !m.Broken && m.In.Plain() && !m.In.Forsaken
}

// Task is what the receiving direction does next.
type Task uint8

// The tasks. Whoever looks at the anchor must first count the bytes that it has,
// then take in the link's notes, and then ask again and take no more than those.
const (
	ReadAnchor Task = iota // no more than Before bytes, unless that is zero
	ReadLink
	AwaitAnswer
	Fail

	// The rest give the program nothing, and are done even while it does not read.
	FinishRun
	Adopt   // drop the link's unread bytes, since the anchor has them too
	Examine // take a header off the anchor, if that is what it has
	Skip    // drop up to Repeats bytes of the anchor
)

// Next returns the task, given how many bytes are unread on the link.
func (m Machine) Next(unread int) Task {
	r := m.In
	switch {
	case r.Phase == AtGap:
		return Fail
	case r.Phase == RunOver && unread == 0:
		return FinishRun
	case r.Phase == RunOver && r.Recall == Answered && unread <= r.Repeats:
		return Adopt
	case r.Before > 0:
		return ReadAnchor
	case r.hasRun() && r.Recall == Asked:
		return AwaitAnswer
	case r.hasRun():
		return ReadLink
	case r.Unsure:
		return Examine
	case r.Repeats > 0:
		return Skip
	}
	return ReadAnchor
}

func (s *step) receivingEvent(e Event) {
	r := &s.In
	if r.Phase == AtGap || r.Forsaken {
		return
	}
	switch e.Kind {
	case Invited:
		*r = Receiver{Phase: Inviting, Raw: e.N != 0}
	case Recall:
		s.recall()
	case Forsake:
		if r.Raw {
			s.recall()
			*r = Receiver{Forsaken: true}
		}
	case Lay:
		r.Lying = s.Remote && r.hasRun()
		if r.Recall == NotAsked {
			s.recall()
		}
	case Overdue:
		if r.Recall == Asked {
			r.Recall = Late
		}
	case Stranded:
		s.breakOff()
	case Stirred:
		s.stirred()
	case TookAnchor:
		s.tookAnchor(e.N)
	case TookLink:
		r.Lying = false
	case Finished, Adopted:
		r.Phase, r.Lying, r.Repeats = NoRun, false, r.Repeats-e.N
	case SawHeader:
		r.Unsure, r.Repeats = false, e.N
		s.cut()
		if e.N < 0 {
			s.stopAtGap()
		}
	case SawNoHeader:
		r.Unsure = false
	case Skipped:
		r.Repeats -= e.N
	case AnchorEnded:
		if r.Before > 0 {
			s.stopAtGap()
		}
		r.Unsure, r.Repeats = false, 0
	default:
		s.takeNote(e)
	}
	if r.Plain() {
		r.Before, r.Inherited, r.Raw = 0, false, false
	}
}

// tookAnchor also hears of reads through the descriptor, which can go too far.
func (s *step) tookAnchor(n int) {
	r := &s.In
	if n > r.Before && (r.hasRun() || r.Repeats > 0) {
		s.stopAtGap()
	}
	r.Before = max(r.Before-n, 0)
}

func (s *step) takeNote(e Event) {
	r := &s.In
	switch {
	case e.Kind == GotUp && r.Phase == Inviting && e.N >= 0:
		r.Phase, r.Before, r.Unsure = InRun, e.N, s.Remote
	case (e.Kind == GotUp || e.Kind == GotDown) && r.Phase == Inviting && s.Remote:
		s.cut() // the peer has given the link up, and its next bytes have overtaken this
	case e.Kind == GotBack && r.Recalling() && s.Remote && !r.Unsure:
		// Likewise, and their header has said the same.
	case e.Kind == GotDown && r.Phase == InRun:
		if r.Recall == NotAsked && r.Raw {
			r.Recall = Asked
		} else if r.Recall == NotAsked && e.N != 0 {
			r.Recall = Late // we have not asked, so no Read is to wait
		}
		// All of the run's bytes were confirmed, so only those that go back can come again.
		r.Phase, r.Unsure = RunOver, r.Unsure && r.Recalling()
		if r.Raw {
			r.Phase = NoRun
			s.do(DropUnread)
		}
	case e.Kind == GotBack && r.Raw && r.Recalling() && r.Phase == NoRun:
		// None of them has been read.
	case e.Kind == GotBack && r.Recalling() && r.Phase != InRun && r.Phase != Inviting && e.N > 0:
		r.Repeats = e.N
	case e.Kind == GotYield && r.Recalling() && r.Phase != InRun:
		r.Recall, r.Unsure = Answered, false
		if r.Phase == Inviting {
			r.Phase = NoRun
		}
	default:
		s.breach()
	}
}

func (s *step) recall() {
	r := &s.In
	switch {
	case s.Link != Live:
	case r.Recall == Late:
		r.Recall = Asked
	case r.Recall == NotAsked && (r.Phase == Inviting || r.hasRun()):
		r.Recall, r.Unsure = Asked, s.Remote && r.hasRun()
		s.do(SendRecall)
	}
}

// stirred is for an anchor that has gone on though no Down has ended the run. The
// peer has died, has lost the link or has written through its descriptor.
func (s *step) stirred() {
	switch {
	case s.In.Phase != InRun:
	case s.Remote:
		s.cut()
	case s.In.Recall == NotAsked:
		s.recall() // a cut could lose what the peer is writing now
	}
}

func (s *step) stopAtGap() {
	s.In = Receiver{Phase: AtGap}
	s.breakOff()
}

func (s *step) receivingLostLink() {
	r := &s.In
	switch r.Phase {
	case Inviting:
		r.Phase = NoRun
	case InRun:
		if r.Phase = RunOver; r.Raw && (s.Life == Open || s.Heir) {
			r.Phase = NoRun
			s.do(DropUnread)
		}
	}
	if r.Recalling() {
		r.Recall = NotAsked
	}
	// A peer that knows of our Close adds no header.
	if s.Link == Parted && s.Life >= Parting && r.Repeats == 0 && !r.Inherited {
		r.Unsure = false
	}
}
