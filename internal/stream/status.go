package stream

import (
	"cmp"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/sdp"
)

var _ status.Anchored = (*Stream)(nil)

const (
	tcp = config.TCP

	// maxMoves is how many of its latest moves a stream remembers.
	maxMoves = 16
)

// The causes of a move to TCP that are no failure.
var (
	errDown       = &config.Unavailable{Cause: status.CauseDown}
	errPinned     = &config.Unavailable{Cause: "the program uses the socket's descriptor"}
	errPolled     = &config.Unavailable{Cause: "the program waits for the socket in its own epoll, poll or select"}
	errHabit      = &config.Unavailable{Cause: "the program calls Control every few Reads or Writes"}
	errPeerDown   = &config.Unavailable{Cause: "an operator has put the peer on TCP"}
	errPeerPinned = &config.Unavailable{Cause: "the peer's program uses its socket's descriptor"}
)

const (
	causeLying     = "bytes lay unread, and the program may be waiting on the descriptor"
	causePeerLying = "bytes lay unread, and the peer's program may be waiting on its descriptor"
)

// history is what Status needs, under mu. A direction counts as on its link through a
// beat, and moves are only the changes that last.
type history struct {
	sending, receiving config.Transport
	why                error
	adapter            string
	moves              []status.Move

	links    int              // that have been attached
	past     status.Counters  // the sum of those that have been given back
	wentBack status.PathBytes // from a link to the anchor
}

func (h *history) retire(leg *sdp.Leg) {
	n := leg.Counters()
	n.MemoryHeld = 0
	h.past.Add(n)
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

func (s *Stream) traffic() status.Traffic {
	h := &s.history
	t := status.Traffic{Sending: h.sending, Receiving: h.receiving, Counters: h.past}
	if s.leg != nil {
		t.Counters.Add(s.leg.Counters())
	}
	n := &t.Counters
	onLinks := status.PathBytes{Sent: n.BytesSent - min(h.wentBack.Sent, n.BytesSent), Received: n.BytesReceived - h.wentBack.Received}
	n.BytesSent += s.out.written.Load()
	n.BytesReceived = onLinks.Received + s.in.read.Load()
	t.Paths[s.Offered()] = onLinks
	t.Paths[tcp] = status.PathBytes{Sent: n.BytesSent - onLinks.Sent, Received: n.BytesReceived - onLinks.Received}
	return t
}

// Status describes the stream, also after Close.
func (s *Stream) Status() status.Stream {
	why := s.config.Pairing.Why()
	s.mu.Lock()
	defer s.mu.Unlock()
	h := &s.history
	st := status.Stream{
		Chosen: s.Offered(), Offered: s.Offered(), Why: cmp.Or(h.why, why),
		Adapter: h.adapter, Moves: slices.Clone(h.moves), Traffic: s.traffic(),
	}
	if s.policy.down {
		st.Why = errDown
	} else if s.exposure.polled && st.Why == nil {
		st.Why = errPolled
	} else if s.hasHabit() && st.Why == nil {
		st.Why = errHabit
	}
	if st.Why != nil {
		st.Chosen = tcp
	}
	return st
}

// Unread counts the bytes that have arrived on either path and not been read.
func (s *Stream) Unread() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	return max(s.socket.waiting()-s.machine.In.Repeats, 0) + s.unread
}

// recordUp is for a direction whose run begins. The caller holds mu, as for all below.
func (s *Stream) recordUp(direction *config.Transport) {
	if *direction != tcp || s.machine.In.Recalling() && direction == &s.history.receiving {
		return
	}
	*direction = s.Offered()
	if s.history.links > 1 {
		s.record(s.Offered(), "a link works again")
	} else {
		s.record(s.Offered(), "the connection is in use")
	}
}

// recordDown is for the end of the peer's run.
func (s *Stream) recordDown(why reason) {
	if why == forNow {
		s.history.receiving = tcp
	}
}

func (s *Stream) recordInvitation() {
	if h := &s.history; h.why == errPeerDown { //nolint:errorlint // it is never wrapped
		h.why = nil
	}
}

// recordRecall is for one from the peer.
func (s *Stream) recordRecall(why reason) {
	h := &s.history
	switch why {
	case forShutdown:
		return
	case forLying:
		s.record(tcp, causePeerLying)
	case forDescriptor:
		s.recordLasting(errPeerPinned)
	case forOperator:
		s.recordLasting(errPeerDown)
		h.receiving = tcp // if the peer's run has just ended for a beat, no other note says so
	}
	h.sending = tcp
}

func (s *Stream) recordOwnRecall() {
	switch s.recallReason() {
	case forLying:
		s.record(tcp, causeLying)
	case forOperator:
		s.record(tcp, errDown.Cause)
	}
}

func (s *Stream) recordPin() { s.recordLasting(errPinned) }

// recordFailure passes over a link that ends only because the connection does.
func (s *Stream) recordFailure(err error) {
	s.ending.failedAt = time.Now()
	if s.machine.Life == move.Open && s.remote && !s.socket.peerEnded() {
		s.history.sending, s.history.receiving = tcp, tcp
		s.recordLasting(&config.Unavailable{Cause: "the link failed", Err: err})
	}
}

func (s *Stream) recordLasting(why error) {
	s.history.why = why
	s.record(tcp, why.Error())
}

// record adds a move, unless the last one led to the same path.
func (s *Stream) record(to config.Transport, cause string) {
	h := &s.history
	if n := len(h.moves); n == 0 && to == tcp || n > 0 && h.moves[n-1].To == to {
		return
	}
	if len(h.moves) == maxMoves {
		h.moves = slices.Delete(h.moves, 0, 1)
	}
	h.moves = append(h.moves, status.Move{Time: time.Now(), To: to, Cause: cause})
	if to == tcp {
		status.MovedDown.Add(status.Cause{cause})
	} else {
		status.MovedUp.Add(1)
	}
	// The program's logger may be slow.
	if log := s.config.Settings.Log; log != config.Silent {
		go log.Debug("sdpnet: moved", "local", s.anchor.LocalAddr(), "remote", s.anchor.RemoteAddr(), "to", to.String(), "cause", cause)
	}
}
