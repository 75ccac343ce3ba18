package move

// Sender is the state of the sending direction.
type Sender struct {
	Phase  SendPhase
	Permit Permit
	End    End
	Debt   Debt

	// Bypassed says that the program has written past us. No later run begins.
	Bypassed bool

	// Raw is the reader's, as its last Ready has said.
	Raw bool

	// TakesBack says that the Down of this run, or of the last, counts as a recall.
	TakesBack bool
}

// SendPhase is where the direction is. The package's comment draws the phases.
type SendPhase uint8

// The phases of a Sender.
const (
	OnAnchor  SendPhase = iota
	OnLink              // Up has been sent
	Stopping            // a Write may still be using the link
	Falling             // Down is on its way
	Left                // the anchor has had nothing since the run, whose unread bytes can thus go back
	Passing             // a Write is about to change that, unless it times out
	Fetching            // those bytes are on their way to us
	Backing             // Back is on its way
	Repeating           // bytes that the link had are going to the anchor
)

// Permit is what the peer's reader has last asked for.
type Permit uint8

// The permits.
const (
	Uninvited Permit = iota
	Welcome          // to one run
	Recalled         // and we have yet to answer with Yield
)

// End is how far CloseWrite has come.
type End uint8

// The steps of CloseWrite.
const (
	Writing End = iota
	Due         // the FIN waits for its place on the anchor
	Sent
)

// Debt says what depends on the bytes that are owed to the anchor.
type Debt uint8

// The kinds of debt.
const (
	NoDebt  Debt = iota
	Copied       // the peer has them too
	Sole         // the peer may not
	Counted      // nor does the program know that; or the peer is raw, and may never look at them
)

// settled reports whether the anchor can take the program's next bytes.
func (o Sender) settled() bool { return o.Phase == OnAnchor || o.Phase == Left || o.Phase == Passing }

// Owes reports whether a Write that has no bytes left must still wait, as some of
// them may depend on this process.
func (o Sender) Owes() bool {
	return o.Phase == Stopping || o.Phase == Backing || o.Phase == Repeating || o.Raw && (o.Phase == Falling || o.Phase == Fetching)
}

// MayRise reports whether a Write may begin a run on the link.
func (m Machine) MayRise() bool {
	return m.Link == Live && m.Out.Permit == Welcome && m.Out.Phase == OnAnchor && !m.Out.Bypassed && m.MayWrite()
}

// MayWrite reports whether the direction still takes bytes.
func (m Machine) MayWrite() bool { return m.Life == Open && m.Out.End == Writing && !m.Broken }

func (s *step) sendingEvent(e Event) {
	o := &s.Out
	switch e.Kind {
	case Rose:
		o.Phase, o.Permit = OnLink, Uninvited
	case Leave:
		s.stop()
	case Retract:
		o.TakesBack = o.TakesBack || o.Phase == OnLink
		s.stop()
	case Stopped:
		s.stopped(e.N)
	case Confirmed:
		s.confirmed()
	case Fetched:
		s.fetched(e.N)
	case Impatient:
		s.change(Left, OnAnchor)
		s.change(Fetching, OnAnchor)
		if s.Life == Leaving && o.Phase == Repeating && o.Raw {
			o.Raw, o.Debt = false, Counted // the link need not stay until the kernel has room
		}
	case Flushed:
		o.Phase, o.Debt = OnAnchor, NoDebt
	case Abandoned:
		if (o.Debt == Sole || o.Debt == Copied && o.Raw) && s.Life == Open {
			o.Debt = Counted
		}
	case Pass:
		s.change(Left, Passing)
	case Passed:
		if e.N == 0 && s.Life == Open {
			s.change(Passing, Left)
		}
		s.change(Passing, OnAnchor)
	case Bypassed, Disordered:
		s.bypassed(e.Kind == Bypassed)
	case CloseWrite:
		o.End = max(o.End, Due)
	case GotReady:
		if o.Permit != Uninvited || o.Phase == OnLink || o.Phase == Stopping {
			s.breach()
		}
		o.Permit, o.Raw = Welcome, e.N != 0 && !s.Remote
		o.TakesBack = o.Raw
	case GotRecall:
		// One that has crossed such a Down is answered by the Yield that follows that.
		if !o.TakesBack || o.Permit == Welcome || o.Phase == OnLink || o.Phase == Stopping {
			o.Permit = Recalled
		}
	}
}

func (s *step) change(from, to SendPhase) {
	if s.Out.Phase == from {
		s.Out.Phase = to
	}
}

func (s *step) stop() {
	if s.Out.Phase == OnLink {
		s.Out.Phase = Stopping
		s.do(StopWrites)
	}
}

func (s *step) stopped(uncertain int) {
	o := &s.Out
	switch {
	case uncertain == 0:
		o.Phase = Falling
		s.tell(SendDown)
		if o.TakesBack {
			o.Permit = Recalled
		}
	case o.Bypassed:
		s.breakOff()
	case s.Link == Parted:
		// The peer's program has read none of them, and its heir knows of no header.
		o.Phase, o.Debt = Repeating, Sole
	default:
		s.repeatBehindHeader()
	}
}

func (s *step) repeatBehindHeader() {
	s.Out.Phase, s.Out.Debt = Repeating, Sole
	s.do(AddHeader)
}

func (s *step) confirmed() {
	s.change(Falling, Left)
	s.change(Backing, Repeating)
}

func (s *step) fetched(n int) {
	o := &s.Out
	if n == 0 {
		o.Phase = OnAnchor
		return
	}
	o.Phase, o.Debt = Backing, Copied
	if s.Link != Live {
		o.Debt = Sole // the peer has closed without seeing them
	}
	s.tell(SendBack)
}

// bypassed is for bytes on the anchor that are not ours. Nothing can go back behind them.
func (s *step) bypassed(ordered bool) {
	o := &s.Out
	o.Bypassed = true
	switch o.Phase {
	case OnLink, Stopping, Falling:
		s.stop()
	case Backing, Repeating:
		s.breakOff()
	default:
		o.Phase = OnAnchor
	}
	if !ordered {
		s.breakOff()
	}
}

// advanceSending takes the steps that need no further event.
func (s *step) advanceSending() {
	o := &s.Out
	if s.Broken {
		s.stop()
		o.Phase, o.Debt = OnAnchor, NoDebt
		return
	}
	if o.Permit == Recalled || !s.MayWrite() || s.Link != Live {
		s.stop()
	}
	if s.Link != Live {
		s.sendingLostLink()
	}
	if o.Phase == Left {
		s.decideAfterRun()
	}
	if o.End == Due {
		s.change(Passing, OnAnchor) // the FIN ends that Write
	}
	if !s.servesRecalls() {
		s.change(Fetching, OnAnchor)
	}
	if o.Phase != OnAnchor {
		return
	}
	if o.Permit == Recalled {
		o.Permit = Uninvited
		s.tell(SendYield)
	}
	if o.End == Due {
		o.End = Sent
		s.do(SendFIN)
	}
}

// sendingLostLink ends the waits for notes that nobody will confirm.
func (s *step) sendingLostLink() {
	o := &s.Out
	s.change(Falling, Left)
	switch {
	case !s.Remote:
		s.change(Backing, Repeating)
	case o.Phase == Fetching:
		o.Phase = OnAnchor
	case o.Phase != Backing:
	case s.Link == Parted || s.Life >= Parting:
		o.Phase, o.Debt = OnAnchor, NoDebt
		s.do(DropOwed)
	default:
		s.repeatBehindHeader() // the peer may or may not have had Back
	}
}

// servesRecalls is false once a FIN is about to wake the peer anyway.
func (s *step) servesRecalls() bool {
	return s.Life == Open || s.Life == Leaving && (s.Heir || s.Out.Raw)
}

// decideAfterRun takes the run's unread bytes back, if they are wanted and can go.
func (s *step) decideAfterRun() {
	o := &s.Out
	// Shared memory still has them after the peer has closed, and its heir needs them.
	reachable := s.Link == Live || s.Link == Parted && !s.Remote || o.Raw
	switch {
	case o.Bypassed, !reachable, o.Permit == Welcome:
		o.Phase = OnAnchor
	case o.Permit == Recalled && s.servesRecalls():
		o.Phase = Fetching
		s.do(Fetch)
	case o.End == Due:
		o.Phase = OnAnchor
	}
}
