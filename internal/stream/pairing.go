package stream

import (
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/status"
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

	// Socket is the true socket. The stream reads and writes it only once a link is attached.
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

// Attach gives the stream a link. It owns m.Leg even if it fails.
func (s *Stream) Attach(m Meeting) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch s.review(); {
	case s.machine.Life != move.Open || s.machine.Broken || s.exposure.pinned:
		err = net.ErrClosed
	case !s.machine.MayAttach():
		err = ErrLinkInUse
	default:
		err = s.watch.start(s.socket, s.onAnchorEvent)
	}
	if err != nil {
		m.Leg.Close()
		return err
	}
	s.leg, s.greeting = m.Leg, status.PathBytes{Sent: m.Sent, Received: m.Received}
	s.history.links++
	if s.history.links == 1 {
		s.exposure.linkedAt = time.Now()
	}
	s.history.adapter, s.history.why = m.Adapter, nil
	s.leg.SetReadDeadline(s.reading.at)
	s.leg.SetWriteDeadline(s.writing.at)
	s.leg.OnChange(s.onChange)
	s.setPatience()
	if s.leg.Remote() {
		s.feed(move.AttachedRemote, 0)
	} else {
		s.feed(move.AttachedLocal, 0)
	}
	s.checkOptions()
	s.reading.suspend(s.anchor.SetReadDeadline) // so that a Read which is waiting invites the peer
	s.moveAtRandom(s.leg)
	s.review()
	return nil
}

// offsets are the kernel's counts, less the greeting.
func (s *Stream) offsets() (host.Offsets, error) {
	at, err := host.TCPOffsets(s.socket, s.config.Dialed)
	at.Written -= min(at.Written, s.greeting.Sent)
	at.Arrived -= min(at.Arrived, s.greeting.Received)
	at.Read -= min(at.Read, s.greeting.Received)
	return at, err
}
