package stream

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

// maxMoves is how many of its latest moves a stream remembers.
const maxMoves = 16

// history is what Status needs. All but the atomics is under mu.
type history struct {
	sent, received atomic.Uint64 // on the anchor

	sending, receiving config.Transport
	why                error
	adapter            string
	moves              []status.Move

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
func (s *Stream) Offered() config.Transport { return s.config.Pairing.Transport() }

// Chosen is Status().Chosen.
func (s *Stream) Chosen() config.Transport { return s.Status().Chosen }

// Traffic is Status().Traffic.
func (s *Stream) Traffic() status.Traffic {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.traffic()
}

func (s *Stream) linkCounters() status.Counters {
	n := s.history.past
	if s.leg != nil {
		n.Add(s.leg.conn.Counters())
	}
	return n
}

func (s *Stream) traffic() status.Traffic {
	h := &s.history
	t := status.Traffic{Sending: h.sending, Receiving: h.receiving, Counters: s.linkCounters()}
	t.Paths[s.Offered()] = status.PathBytes{Sent: t.Counters.BytesSent, Received: t.Counters.BytesReceived}
	t.Paths[config.TCP] = status.PathBytes{Sent: h.sent.Load(), Received: h.received.Load()}
	t.Counters.BytesSent += t.Paths[config.TCP].Sent
	t.Counters.BytesReceived += t.Paths[config.TCP].Received
	return t
}

// Status describes the stream, also after Close.
func (s *Stream) Status() status.Stream {
	why := s.config.Pairing.Why()
	s.mu.Lock()
	defer s.mu.Unlock()
	chosen, h := s.Offered(), &s.history
	why = cmp.Or(h.why, why)
	if why != nil {
		chosen = config.TCP
	}
	st := status.Stream{
		Chosen: chosen, Offered: s.Offered(), Why: why,
		Adapter: h.adapter, Moves: slices.Clone(h.moves), Traffic: s.traffic(),
	}
	if s.down {
		st.Chosen, st.Why = config.TCP, &config.Unavailable{Cause: errDown.Error()}
	}
	return st
}

var errDown = errors.New(status.CauseDown)

// SetDown makes a Stream a status.Anchored.
func (s *Stream) SetDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down = down; down && s.leg != nil && !s.closed.Load() {
		s.recall(s.leg, errDown)
	}
}

// movedUp records the first of a leg's two moves. The caller holds mu, as for all below.
func (s *Stream) movedUp(l *leg) {
	if l.moved && l.peerMoved || l.cause != nil {
		return
	}
	cause := "the connection is in use"
	if s.history.links > 0 {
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
	for _, chosen := range [...]error{errPeerMovedDown, errPeerRecalled, errPeerPinned, errPinned, errSlowToClose, errForced, errDown} {
		if errors.Is(cause, chosen) {
			why = &config.Unavailable{Cause: cause.Error()}
		}
	}
	if !s.closed.Load() && !errors.Is(cause, errForced) && !errors.Is(cause, errDown) && !errors.Is(cause, errPeerRecalled) {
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

func (s *Stream) record(to config.Transport, cause string) {
	h := &s.history
	if len(h.moves) == maxMoves {
		h.moves = slices.Delete(h.moves, 0, 1)
	}
	h.moves = append(h.moves, status.Move{Time: time.Now(), To: to, Cause: cause})
	countMove(to, cause)
	s.log("sdpnet: moved", "to", to.String(), "cause", cause)
}

// log does not wait for the program's logger.
func (s *Stream) log(message string, args ...any) {
	if log := s.config.Settings.Log; log != config.Silent {
		go log.Debug(message, append([]any{"local", s.anchor.LocalAddr(), "remote", s.anchor.RemoteAddr()}, args...)...)
	}
}
