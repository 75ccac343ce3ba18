package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/sdp"
)

// Stream is one end of an anchored stream. Its methods may be called from any
// goroutine, and fail with the bare errors that a socket gives: a syscall.Errno,
// io.EOF, net.ErrClosed or os.ErrDeadlineExceeded.
type Stream struct {
	rmu, wmu sync.Mutex

	// These say how a call may go round the machine. They are set under mu.
	readFrom, writeTo atomic.Pointer[sdp.Leg] // the direction is settled on this link
	writeToRaw        atomic.Pointer[sdp.Leg] // in place of writeTo, if the reader is raw
	linkless          atomic.Bool             // the anchor is all that there is
	toAnchor          atomic.Bool             // there is a link, but only a Write can begin to use it
	untidy            atomic.Bool             // whoever lets go of rmu must review

	remote bool // its links lead to another host
	anchor Anchor
	socket socket
	config Config

	mu        sync.Mutex
	machine   move.Machine
	leg       *sdp.Leg
	unread    int           // on the link, at the last news
	confirmed bool          // the peer had all our notes, at the last news
	changed   chan struct{} // closed at the next change, if anyone waits for that
	watch     watch
	greeting  status.PathBytes // that came first on the anchor, and that our offsets leave out
	failure   error            // an error that the kernel does not hold for the program

	in               inbound
	out              outbound
	reading, writing deadline
	policy           policy
	lockstep         lockstep
	exposure         exposure
	stranded         stranded
	ending           ending
	history          history
}

// New starts a stream on a, and owns a from then on.
func New(a Anchor, cfg Config) *Stream {
	s := &Stream{anchor: a, config: cfg, remote: cfg.Pairing.Transport().Remote()}
	s.socket = socket{cfg.Socket, &s.in.receiver}
	s.linkless.Store(true)
	cfg.Pairing.Begin(s)
	return s
}

var (
	// errAgain says that the stream has changed its state, and the step is to be repeated.
	errAgain = errors.New("stream: try again")

	// errWouldBlock ends a step that may not wait.
	errWouldBlock = errors.New("stream: nothing has arrived")
)

// bare takes package net's wrapping off an error of the anchor.
func bare(err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	for _, plain := range [...]error{io.EOF, os.ErrDeadlineExceeded, net.ErrClosed} {
		if errors.Is(err, plain) {
			return plain
		}
	}
	return err
}

// anchorFailed reports whether err is one that the kernel gives only once.
func anchorFailed(err error) bool {
	errno, is := errors.AsType[syscall.Errno](err)
	return is && errno != syscall.EAGAIN
}

// hold keeps err for the next call that would otherwise give EOF or EPIPE. The caller
// holds mu, as for reportOr.
func (s *Stream) hold(err error) {
	if s.failure == nil && !s.machine.Broken && !errors.Is(err, syscall.EPIPE) {
		s.failure = err
	}
}

// reportOr returns the error that is held, or else otherwise. A reset is reported
// once, as TCP does. A breach of the protocol is reported every time.
func (s *Stream) reportOr(otherwise error) error {
	err := s.failure
	if err == nil {
		return otherwise
	}
	if !errors.Is(err, syscall.EPROTO) {
		s.failure = nil
	}
	return err
}
