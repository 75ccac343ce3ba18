package bench

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"
)

// sinkBuffer is the least that a sink offers to each Read.
const sinkBuffer = 64 << 10

// Server answers the workloads of this package. A connection costs it one
// goroutine and one buffer of at most MaxSize bytes. A limit of zero is no
// limit, which suits only clients that are trusted.
type Server struct {
	// MaxConns is how many connections are served at once, over all listeners.
	// Further ones are closed.
	MaxConns int

	// RequestTimeout is how long a client may take to send its request.
	RequestTimeout time.Duration

	// Lifetime is how long a connection may last after its request.
	Lifetime time.Duration

	// MaxSize, if set, replaces the constant of that name.
	MaxSize int

	// Memory, if set, gives the memory that a sink reads into.
	Memory func(size int) []byte

	// ReadSize, if set, is how many bytes a sink offers to each Read.
	ReadSize int

	// Work, if set, is called by a sink with the result of each Read, to play a
	// reader that has something to do with the bytes.
	Work func(n int)

	// Failed, if set, is told why a connection was dropped. Calls may overlap.
	Failed func(client net.Addr, err error)

	open atomic.Int64
}

// Serve answers the connections of l until l is closed. It does not wait for
// those that are still open.
func (s *Server) Serve(l net.Listener) {
	for {
		c, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			// Out of descriptors, most likely, which passes as clients leave.
			s.fail(l.Addr(), err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		if n := s.open.Add(1); s.MaxConns > 0 && n > int64(s.MaxConns) {
			s.finish(c, fmt.Errorf("already serving %d connections", s.MaxConns))
			continue
		}
		go func() { s.finish(c, s.answer(c)) }()
	}
}

func (s *Server) finish(c net.Conn, err error) {
	s.open.Add(-1)
	if err != nil {
		s.fail(c.RemoteAddr(), err)
	}
	c.Close()
}

func (s *Server) fail(client net.Addr, err error) {
	if s.Failed != nil {
		s.Failed(client, err)
	}
}

func (s *Server) answer(c net.Conn) error {
	if s.RequestTimeout > 0 {
		if err := c.SetDeadline(time.Now().Add(s.RequestTimeout)); err != nil {
			return err
		}
	}
	var head [requestLen]byte
	if _, err := io.ReadFull(c, head[:]); err != nil {
		return unlessEOF(err)
	}
	req, err := parseRequest(head, cmp.Or(s.MaxSize, MaxSize))
	if err != nil {
		return err
	}
	if s.RequestTimeout > 0 || s.Lifetime > 0 {
		var end time.Time
		if s.Lifetime > 0 {
			end = time.Now().Add(s.Lifetime)
		}
		if err := c.SetDeadline(end); err != nil {
			return err
		}
	}
	switch req.kind {
	case kindSink:
		return s.sink(c, req.size)
	case kindSource:
		return source(c, req.size)
	}
	return echo(c, req.size)
}

func echo(c net.Conn, size int) error {
	buf := make([]byte, size)
	for {
		if _, err := io.ReadFull(c, buf); err != nil {
			// Answering the client's FIN with a reset leaves no socket in
			// TIME_WAIT, so a client that dials in a loop never runs out of
			// ports. It spares TCP one packet.
			if c, ok := c.(interface{ SetLinger(int) error }); ok {
				_ = c.SetLinger(0)
			}
			return unlessEOF(err)
		}
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

// sink checks only the last byte of each read: a pass over all of them would
// cost as much as the transfer that is being measured.
func (s *Server) sink(c net.Conn, size int) error {
	var buf []byte
	if n := cmp.Or(s.ReadSize, max(size, sinkBuffer)); s.Memory != nil {
		buf = s.Memory(n)
	} else {
		buf = make([]byte, n)
	}
	var total uint64
	report := func() error { return binary.Write(c, binary.BigEndian, total) }
	for {
		n, err := c.Read(buf)
		if n > 0 {
			total += uint64(n)
			at := int((total - 1) % uint64(size))
			switch last, want := buf[n-1], patternAt(at); {
			case last == want:
			case last == ^want && at == size-1:
				err = cmp.Or(err, report())
			default:
				return fmt.Errorf("byte %d of the stream is wrong", total-1)
			}
			if s.Work != nil {
				s.Work(n)
			}
		}
		if errors.Is(err, io.EOF) {
			return report()
		}
		if err != nil {
			return err
		}
	}
}

// source writes until the client closes, which is how it says stop.
func source(c net.Conn, size int) error {
	for msg := Message(size); ; {
		if _, err := c.Write(msg); errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		} else if err != nil {
			return nil
		}
	}
}

func unlessEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
