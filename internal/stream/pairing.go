package stream

import (
	"errors"
	"math/rand/v2"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/sdp"
)

// Anchor is the TCP connection under a stream: a *net.TCPConn, or a wrapper that
// sends and strips a greeting inside these methods and inside its RawConn.
type Anchor interface {
	net.Conn
	syscall.Conn
	CloseRead() error
	CloseWrite() error
	SetLinger(seconds int) error
}

// Config describes one end of a stream.
type Config struct {
	Settings *config.Config

	// Socket is the true socket. The stream uses it only once a link is attached.
	Socket syscall.RawConn

	// Dialed says that this end made the connection.
	Dialed bool

	Pairing Pairing
}

// Pairing decides when a stream gets a link, and makes it. The stream calls it with
// none of its locks held.
type Pairing interface {
	Transport() config.Transport

	// Begin is called once, at the end of New.
	Begin(s *Stream)

	// Traffic follows each call that moved n bytes on the anchor while the stream had
	// no usable link.
	Traffic(n int)

	// LinkEnded says that the link has been given back, so that another may be made.
	// failed asks for a pause that grows.
	LinkEnded(failed bool)

	// Settle says that the descriptor is about to leave our hands. Unless it fails, no
	// greeting comes or goes afterwards.
	Settle() error

	// Stop says that no further link is wanted.
	Stop()

	// Why returns what keeps the stream from having a link, or nil. It may ask the kernel.
	Why() error
}

// Meeting is a link whose other end has been proven.
type Meeting struct {
	Leg     *sdp.Leg
	Adapter string

	// The bytes of greeting that went each way on the anchor. No more will.
	Sent, Received uint64
}

// ErrLinkInUse says that the last link's bytes have not all been read.
var ErrLinkInUse = errors.New("the last link is still in use")

const firstKnock = 100 * time.Microsecond

// Attach gives the stream a link. It owns m.Leg even if it fails.
func (s *Stream) Attach(m Meeting) error {
	l := &leg{
		conn: m.Leg.Conn(), carrier: m.Leg, transport: s.Offered(), remote: m.Leg.Remote(), adapter: m.Adapter,
		changed: make(chan struct{}, 1),
	}
	s.greetingSent.Store(m.Sent)
	s.greetingReceived.Store(m.Received)
	if err := s.attach(l); err != nil {
		l.carrier.Cut(err)
		go m.Leg.Close()
		return err
	}
	m.Leg.OnChange(func() { s.onChange(l) })
	for pause := firstKnock; !s.sayReady(l) && !l.carrier.State().Gone; pause = min(2*pause, lastTick) {
		time.Sleep(pause)
	}
	s.onChange(l)
	if s.config.Settings.Moves == config.MoveAtRandom {
		s.recallAtRandom(l)
	}
	return nil
}

func (s *Stream) attach(l *leg) error {
	s.catchUp()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.review()
	switch {
	case s.leg != nil:
		return ErrLinkInUse
	case s.stopped:
		return net.ErrClosed
	}
	if err := l.watch.start(s.raw, func() { s.onAnchorEvent(l) }); err != nil {
		return err
	}
	s.leg = l
	s.tuning.apply(l)
	_ = l.conn.SetReadDeadline(s.reading.at)
	_ = l.conn.SetWriteDeadline(s.writing.at)
	if s.readShut {
		_ = l.conn.CloseRead()
	}
	if s.writeShut || s.anchorShut {
		s.endDirection(l)
	}
	return nil
}

// sayReady lets both directions use the link. It reports false if it must be repeated.
func (s *Stream) sayReady(l *leg) bool {
	s.gate.Lock()
	defer s.gate.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || s.down || s.leg != l {
		l.carrier.Cut(net.ErrClosed)
		return true
	}
	// A Read that is under way looks at the guard when it has its bytes.
	l.ready = true
	s.updateGuard()
	l.ready = l.carrier.SendNote(link.Note{Kind: noteReady})
	if l.ready {
		s.invited.Store(l.invited && !l.outDone)
		s.history.why = nil
	}
	s.review()
	return l.ready
}

func (s *Stream) recallAtRandom(l *leg) {
	longest := 20 * time.Millisecond
	if l.remote {
		longest = time.Second
	}
	time.AfterFunc(rand.N(longest>>rand.N(8)), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.leg == l && !s.closed.Load() && !s.recall(l, errForced) {
			s.recallAtRandom(l)
		}
	})
}

// stopPairing is for a caller that holds mu.
func (s *Stream) stopPairing() {
	if !s.stopped {
		s.stopped = true
		go s.config.Pairing.Stop()
	}
}

// noteTraffic tells the pairing of a call that moved n bytes on the anchor.
func (s *Stream) noteTraffic(n int) {
	s.mu.Lock()
	l := s.leg
	usable := s.down || l != nil && l.cause == nil
	s.mu.Unlock()
	if !usable {
		s.config.Pairing.Traffic(n)
	}
}

// offsets are the kernel's counts, less the greeting.
func (s *Stream) offsets() (host.Offsets, error) {
	at, err := host.TCPOffsets(s.raw, s.config.Dialed)
	at.Written -= min(at.Written, s.greetingSent.Load())
	at.Arrived -= min(at.Arrived, s.greetingReceived.Load())
	at.Read -= min(at.Read, s.greetingReceived.Load())
	return at, err
}
