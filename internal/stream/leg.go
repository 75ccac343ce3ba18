package stream

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/sdp"
)

// The kinds of note. A kind that we do not know is ignored.
const (
	noteReady  = 16 + iota // the sender's peer may move up
	noteUp                 // at Offset; Data starts with the marker of a resume header
	noteRecall             // move down; for good if Offset is 1
	noteClosed             // the sender's program has closed, so resume nothing
)

// probeEvery is how often a remote link is tested while something depends on it.
const probeEvery = 400 * time.Millisecond

// The causes of a move down that are no failure of the link itself.
var (
	errPeerMovedDown = errors.New("the peer went back to TCP")
	errPeerRecalled  = errors.New("the peer asked to go back to TCP")
	errPeerPinned    = errors.New("the peer's program uses its socket's descriptor")
	errPinned        = errors.New("the program uses the socket's descriptor")
	errAnchorFailed  = errors.New("the TCP connection failed")
	errNoAcks        = errors.New("the peer does not acknowledge what it is sent")
	errSlowToClose   = errors.New("the peer did not acknowledge the last bytes in time")
	errLeft          = errors.New("the link took no more")
	errForced        = errors.New("a test asked for it")
)

// leg is the stream's time on one link.
type leg struct {
	conn      *sdp.Conn
	carrier   link.Carrier
	transport config.Transport
	remote    bool
	adapter   string

	changed chan struct{} // for a pairing or a Close that waits
	tending atomic.Bool   // a goroutine is waiting for turn, to tend the leg

	peerEnded atomic.Bool // the anchor has ended, so the link is probed until it does too

	// The rest is under Stream.mu.
	ready    bool // we have said so
	invited  bool // the peer has
	recalled bool // we have sent noteRecall
	watch    watch
	failed   bool

	moved  bool // our direction, at offset
	offset uint64

	peerMoved  bool // at peerOffset
	peerOffset uint64
	peerMarker [markerLen]byte

	peerClosed bool
	peerLives  bool // it has done something on purpose that ends the link

	cause   error // why the stream leaves the link, once that is known
	endedAt time.Time

	inDone, outDone bool // that direction needs the link no more
}

func (l *leg) used() bool { return l.moved || l.peerMoved }

// probe has a remote link find out whether it still works, though it is idle.
func (l *leg) probe(on bool) {
	var every time.Duration
	if on || l.peerEnded.Load() {
		every = probeEvery
	}
	_ = l.conn.SetKeepAlive(every) // fails only once the link has been given back
}

// onChange is called by the engine.
func (s *Stream) onChange(l *leg) {
	s.mu.Lock()
	if s.leg == l {
		s.review()
	}
	s.mu.Unlock()
	select {
	case l.changed <- struct{}{}:
	default:
	}
	if l.remote && !l.tending.Swap(true) {
		s.turn.Lock()
		l.tending.Store(false)
		s.tend()
		s.turn.Unlock()
	}
}

// review takes in the link's news, and gives the link back once neither direction
// needs it. The caller holds mu.
func (s *Stream) review() {
	l := s.leg
	if l == nil {
		return
	}
	// What the state shows came after the notes that are taken next.
	st := l.carrier.State()
	for n, ok := l.carrier.NextNote(); ok; n, ok = l.carrier.NextNote() {
		s.takeNote(l, n)
	}
	if st.Unread && !l.peerMoved && !st.Gone {
		s.breach(l, "the peer sent bytes before it moved")
	}
	if st.Gone && l.endedAt.IsZero() {
		s.linkEnded(l, st)
	}
	if (st.EOF || st.Gone) && (!l.peerMoved || !l.remote && !st.Unread) {
		l.inDone = true
	}
	if l.inDone && l.outDone && !s.closed.Load() {
		s.release(l)
	}
	s.updateGuard()
}

func (s *Stream) updateGuard() {
	l := s.leg
	s.guarded.Store(l != nil && l.ready && !l.inDone)
}

func (s *Stream) takeNote(l *leg, n link.Note) {
	switch n.Kind {
	case noteReady:
		l.invited = true
		s.invited.Store(l.ready && !l.outDone && !l.moved)
	case noteUp:
		if !l.ready || l.peerMoved {
			s.breach(l, "the peer moved without being asked")
			return
		}
		l.peerMoved, l.peerOffset, l.peerMarker = true, n.Offset, [markerLen]byte(n.Data[:])
		s.suspend(&s.reading, s.anchor.SetReadDeadline)
		if l.remote {
			l.watch.includeInput(s.raw)
		}
		s.history.receiving = l.transport
		s.movedUp(l)
	case noteRecall:
		cause := errPeerRecalled
		if n.Offset == 1 && l.ready {
			cause = errPeerPinned
			s.stopPairing()
		}
		l.peerLives = true
		s.quit(l, cause)
	case noteClosed:
		l.peerClosed = true
	}
}

// breach ends a link whose peer has broken the protocol. If the peer had been
// proven, that ends the stream too. The caller holds mu.
func (s *Stream) breach(l *leg, what string) {
	err := fmt.Errorf("%s: %w", what, syscall.EPROTO)
	l.carrier.Cut(err)
	if l.inDone = true; l.ready {
		s.breakOff(err)
	}
}

func (s *Stream) linkEnded(l *leg, st link.CarrierState) {
	l.endedAt = time.Now()
	s.invited.Store(false)
	switch {
	case !l.remote:
		l.outDone = true
		if st.Err != nil && l.used() && !errors.Is(st.Err, errAnchorFailed) {
			s.breakOff(st.Err)
		}
		return
	case !l.moved:
		l.outDone = true
	}
	l.carrier.Cut(st.Err) // which frees the adapter
	if l.cause == nil && !l.peerClosed && (!st.EOF || !s.writeShut) && l.ready {
		cause := st.Err
		if cause == nil {
			cause = syscall.ECONNRESET
		}
		s.movedDown(l, cause)
		l.failed = true
	}
}

// quit takes our direction off the link, and on a remote link both. The caller
// holds mu.
func (s *Stream) quit(l *leg, cause error) {
	if l.cause == nil {
		s.movedDown(l, cause)
	}
	if l.remote {
		l.carrier.Cut(cause)
	} else {
		s.endDirection(l)
	}
}

// endDirection ends our direction on shared memory, or on a link that it has not
// moved to. The caller holds mu.
func (s *Stream) endDirection(l *leg) {
	s.invited.Store(false)
	l.outDone = true
	l.carrier.EndWrites(!s.writeShut)
}

// recall takes both directions off the link. It reports whether the peer has been
// told, which a link with no room puts off. The caller holds mu.
func (s *Stream) recall(l *leg, cause error) bool {
	n := link.Note{Kind: noteRecall}
	if errors.Is(cause, errPinned) {
		n.Offset = 1
	}
	l.recalled = l.recalled || l.carrier.SendNote(n)
	s.quit(l, cause)
	s.review()
	return l.recalled || l.remote
}

func (s *Stream) release(l *leg) {
	s.leg = nil
	s.invited.Store(false)
	l.watch.stop(s.raw)
	s.history.retire(l)
	go s.config.Pairing.LinkEnded(l.failed)
	_ = l.conn.SetDeadline(time.Time{}) // a call that still comes here must go on to the anchor's
	go l.conn.Close()                   //nolint:errcheck // nothing depends on it
}

// onAnchorEvent is called when something has happened to the anchor that no call
// of the program may be there to see.
func (s *Stream) onAnchorEvent(l *leg) {
	at, err := s.offsets()
	failed := hasError(s.raw)
	s.mu.Lock()
	switch {
	case s.leg != l || s.closed.Load():
	case failed:
		l.carrier.Cut(errAnchorFailed)
	case err != nil || !l.remote || !l.peerMoved:
	case at.Arrived > l.peerOffset:
		l.peerLives = true
		l.carrier.Cut(errPeerMovedDown)
	case at.PeerEnded && !l.carrier.State().EOF:
		l.peerEnded.Store(true)
		l.probe(true)
	}
	s.mu.Unlock()
	s.onChange(l)
}
