package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
)

// Stream is one end of an anchored stream. Its methods may be called from any
// goroutine, and fail with the bare errors that a socket gives: a syscall.Errno,
// io.EOF, net.ErrClosed or os.ErrDeadlineExceeded.
type Stream struct {
	anchor Anchor
	raw    syscall.RawConn
	user   syscall.RawConn // the anchor's, for the program's calls
	config Config

	rmu sync.Mutex
	in  inbound // under rmu

	wmu  sync.Mutex
	turn sync.Mutex
	out  outbound // under turn

	// gate is held while a caller reads the real descriptor, and to become guarded.
	gate sync.Mutex

	shortcut                       atomic.Pointer[leg] // takes small Writes without wmu
	guarded                        atomic.Bool         // what the anchor gives may not be the stream's next bytes
	invited                        atomic.Bool         // the next Write should move up
	exposed                        atomic.Bool         // the program has had the descriptor, so only the kernel knows the offsets
	detached                       atomic.Bool         // the anchor alone is the stream, and others may have it too
	greetingSent, greetingReceived atomic.Uint64

	closed atomic.Bool // set under mu

	mu                  sync.Mutex
	leg                 *leg
	reading, writing    deadline
	readShut, writeShut bool
	anchorShut          bool // the program has ended our direction through the descriptor
	failure             failure
	down                bool // by an operator
	stopped             bool // no further link is wanted
	tuning              Tuning
	linger              lingerMark
	history             history
}

// New starts a stream on a, and owns a from then on.
func New(a Anchor, cfg Config) *Stream {
	s := &Stream{anchor: a, config: cfg}
	s.raw = cfg.Socket
	s.user, _ = a.SyscallConn() // fails only for a nil connection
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
	_, is := errors.AsType[syscall.Errno](err)
	return is
}

// failure is an error that the kernel does not hold for the program: one that we
// have taken from the anchor ahead of it, or that of a link which lost bytes.
type failure struct {
	unreported error
	broken     atomic.Bool // nothing more moves in either direction; set under mu
}

// hold keeps err for the next call that would otherwise give EOF or EPIPE.
func (s *Stream) hold(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure.hold(err)
}

func (f *failure) hold(err error) {
	if f.unreported == nil && !errors.Is(err, syscall.EPIPE) {
		f.unreported = err
	}
}

// breakOff ends both directions with err. The caller holds mu.
func (s *Stream) breakOff(err error) {
	if s.failure.broken.Swap(true) {
		return
	}
	s.failure.unreported = err
	s.stopPairing()
	s.suspend(&s.reading, s.anchor.SetReadDeadline)
	s.suspend(&s.writing, s.anchor.SetWriteDeadline)
}

// reportOr returns the error that is held, or else otherwise. A reset is reported
// once, as TCP does. A breach of the protocol is reported every time.
func (s *Stream) reportOr(otherwise error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.failure.unreported
	if err == nil {
		return otherwise
	}
	if !errors.Is(err, syscall.EPROTO) {
		s.failure.unreported = nil
	}
	return err
}

// SetLinger is *net.TCPConn's.
func (s *Stream) SetLinger(seconds int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed.Load():
		return net.ErrClosed
	case s.linger.set.Load():
		s.linger.own = seconds
		return nil
	}
	return bare(s.anchor.SetLinger(seconds))
}

// Tune applies the options that a link has too. f sets them on the anchor, and
// changes t. They hold for later links as well.
func (s *Stream) Tune(f func(t *Tuning) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := f(&s.tuning)
	if err == nil && s.leg != nil {
		s.tuning.apply(s.leg)
	}
	return err
}

// Tuning is the socket options that a link has too.
type Tuning struct {
	Delay      bool // SetNoDelay(false)
	ReadBuffer int  // zero for the default
}

func (t Tuning) apply(l *leg) {
	// These fail only once the link has been given back.
	_ = l.conn.SetNoDelay(!t.Delay)
	if t.ReadBuffer != 0 {
		_ = l.conn.SetReadBuffer(t.ReadBuffer)
	}
}
