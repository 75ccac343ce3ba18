package stream

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

// maxMoves is how many of its latest moves a stream remembers.
const maxMoves = 16

// Status says where a stream is, and how it came there.
type Status struct {
	// Chosen is the path that the stream is on, or will move to.
	Chosen config.Transport

	// Offered is the path that it would have if nothing stood in the way, and Why
	// is what does. Why is nil if Chosen is Offered.
	Offered config.Transport
	Why     error

	Sending, Receiving config.Transport
	Adapter            string // of the last RDMA link
	Moves              []Move
	Paths              [config.Transports]PathBytes

	// Counters sum the stream's links, but their byte counts include the anchor's.
	Counters status.Counters
}

// Move is a change of path.
type Move struct {
	Time  time.Time
	To    config.Transport
	Cause string
}

// PathBytes counts the program's bytes on one path.
type PathBytes struct{ Sent, Received uint64 }

// history is what Status needs. All but the atomics is under mu.
type history struct {
	sent, received atomic.Uint64 // on the anchor

	sending, receiving config.Transport
	why                error
	stayCounted        bool
	adapter            string
	moves              []Move

	links int             // that have been given back
	past  status.Counters // their sum
}

func (h *history) retire(l *leg) {
	n := l.conn.Counters()
	n.MemoryHeld = 0
	h.past.Add(n)
	h.links++
}

// Offered is Status().Offered.
func (s *Stream) Offered() config.Transport { return s.config.Way.Transport() }

// Chosen is Status().Chosen.
func (s *Stream) Chosen() config.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.chosen()
}

func (s *Stream) chosen() config.Transport {
	s.checkWay()
	if s.history.why != nil {
		return config.TCP
	}
	return s.config.Way.Transport()
}

// Counters is Status().Counters.
func (s *Stream) Counters() status.Counters {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.withAnchor(s.linkCounters())
}

// AnchorBytes counts the program's bytes on the anchor, in both directions.
func (s *Stream) AnchorBytes() uint64 { return s.history.sent.Load() + s.history.received.Load() }

func (s *Stream) linkCounters() status.Counters {
	n := s.history.past
	if s.leg != nil {
		n.Add(s.leg.conn.Counters())
	}
	return n
}

func (s *Stream) withAnchor(n status.Counters) status.Counters {
	n.BytesSent += s.history.sent.Load()
	n.BytesReceived += s.history.received.Load()
	return n
}

// Status describes the stream, also after Close.
func (s *Stream) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	chosen, h, onLinks := s.chosen(), &s.history, s.linkCounters()
	st := Status{
		Chosen: chosen, Offered: s.config.Way.Transport(), Why: h.why,
		Sending: h.sending, Receiving: h.receiving, Adapter: h.adapter,
		Moves: slices.Clone(h.moves), Counters: s.withAnchor(onLinks),
	}
	st.Paths[st.Offered] = PathBytes{onLinks.BytesSent, onLinks.BytesReceived}
	st.Paths[config.TCP] = PathBytes{st.Counters.BytesSent - onLinks.BytesSent, st.Counters.BytesReceived - onLinks.BytesReceived}
	return st
}

// movedUp records the first of a leg's two moves. The caller holds mu, as for all below.
func (s *Stream) movedUp(l *leg) {
	if l.moved && l.peerMoved || l.cause != nil {
		return
	}
	cause := "the connection is in use"
	if s.pairing.hold > 0 {
		cause = "a link works again"
	}
	s.history.adapter = l.adapter
	s.record(l.transport, cause)
}

// movedDown records that our direction leaves l, and on a remote link both.
func (s *Stream) movedDown(l *leg, cause error) {
	h := &s.history
	if l.cause = cause; s.closed.Load() && l.carrier.Acked() == l.conn.Counters().BytesSent {
		return // the link has carried all that it had to
	}
	if h.sending = config.TCP; l.remote {
		h.receiving = config.TCP
	}
	why := &config.Unavailable{Cause: "the link failed", Err: cause}
	for _, chosen := range [...]error{errPeerMovedDown, errPeerRecalled, errPeerPinned, errPinned, errSlowToClose, errForced} {
		if errors.Is(cause, chosen) {
			why = &config.Unavailable{Cause: cause.Error()}
		}
	}
	if !s.closed.Load() && !errors.Is(cause, errForced) && !errors.Is(cause, errPeerRecalled) {
		h.why = why
	}
	if l.used() {
		s.record(config.TCP, why.Error())
	}
}

// receivingMovedDown is for bytes that come on the anchor after a link has ended.
// It takes mu itself.
func (s *Stream) receivingMovedDown() {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := &s.history
	if l := s.leg; l != nil && l.peerMoved && !l.inDone {
		return // the peer is on the next link already
	}
	if h.receiving = config.TCP; len(h.moves) > 0 && h.moves[len(h.moves)-1].To != config.TCP {
		s.record(config.TCP, errPeerMovedDown.Error())
	}
}

// stayed records why the stream has no link.
func (s *Stream) stayed(why error) {
	h := &s.history
	if _, ok := errors.AsType[*config.Unavailable](why); !ok {
		why = &config.Unavailable{Cause: "no link could be made", Err: why}
	}
	s.countStay(why.Error())
	if h.why == nil || errors.Is(h.why, s.config.Doubt) {
		s.log("sdpnet: staying on TCP", "cause", why.Error())
	}
	if h.why == nil || len(h.moves) == 0 { // the cause of a move down says more
		h.why = why
	}
}

func (s *Stream) record(to config.Transport, cause string) {
	h := &s.history
	if len(h.moves) == maxMoves {
		h.moves = slices.Delete(h.moves, 0, 1)
	}
	h.moves = append(h.moves, Move{time.Now(), to, cause})
	countMove(to, cause)
	s.log("sdpnet: moved", "to", to.String(), "cause", cause)
}

// log does not wait for the program's logger.
func (s *Stream) log(message string, args ...any) {
	if log := s.config.Settings.Log; log != config.Silent {
		go log.Debug(message, append([]any{"local", s.anchor.LocalAddr(), "remote", s.anchor.RemoteAddr()}, args...)...)
	}
}
