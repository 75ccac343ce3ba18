package testnet

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
)

// period is prime, so no loss or repeat of whole buffers can go unseen.
const period = 1_000_003

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// ErrCorrupt is wrapped by the error for a byte that was never sent, or for a
// Read that breaks net.Conn's habits.
var ErrCorrupt = errors.New("corrupt stream")

// A Stream is a position in an endless sequence of bytes that depends only on
// ID. The sender and the receiver each keep their own.
type Stream struct {
	ID     uint32
	Offset int64
}

// ahead returns some of the next n bytes.
func (s *Stream) ahead(n int) []byte {
	b := noise()[(int64(s.ID)*7919+s.Offset)%period:]
	return b[:min(n, len(b))]
}

// Read fills p and moves past it.
func (s *Stream) Read(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := copy(rest, s.ahead(len(rest)))
		s.Offset += int64(n)
		rest = rest[n:]
	}
	return len(p), nil
}

// Write checks that p holds the next bytes, and moves past them.
func (s *Stream) Write(p []byte) (int, error) {
	for done := 0; done < len(p); {
		want := s.ahead(len(p) - done)
		if !bytes.HasPrefix(p[done:], want) {
			i := 0
			for p[done+i] == want[i] {
				i++
			}
			return done, fmt.Errorf("%w: stream %d differs at byte %d", ErrCorrupt, s.ID, s.Offset+int64(i))
		}
		s.Offset += int64(len(want))
		done += len(want)
	}
	return len(p), nil
}

// Peek returns the next n bytes without moving.
func (s Stream) Peek(n int) []byte {
	b := make([]byte, n)
	_, _ = s.Read(b)
	return b
}

// Send writes n bytes in writes of at most size, and moves past those that w took.
func (s *Stream) Send(w io.Writer, n, size int) error {
	buf := make([]byte, min(n, size))
	for n > 0 {
		p := buf[:min(n, len(buf))]
		ahead := *s
		_, _ = ahead.Read(p)
		took, err := w.Write(p)
		s.Offset += int64(took)
		if err != nil {
			return err
		}
		if took != len(p) {
			return fmt.Errorf("%w: Write took %d of %d bytes with no error", ErrCorrupt, took, len(p))
		}
		n -= took
	}
	return nil
}

// Receive reads and checks n bytes, in reads of at most size.
func (s *Stream) Receive(r io.Reader, n, size int) error {
	buf := make([]byte, min(n, size))
	for n > 0 {
		got, err := r.Read(buf[:min(n, len(buf))])
		if (got == 0) == (err == nil) {
			return fmt.Errorf("%w: Read returned %d bytes and the error %s", ErrCorrupt, got, fmt.Sprint(err))
		}
		if err != nil {
			return err
		}
		if _, err := s.Write(buf[:got]); err != nil {
			return err
		}
		n -= got
	}
	return nil
}

// Drain reads and checks bytes until an error, which is io.EOF at a clean end.
func (s *Stream) Drain(r io.Reader) error {
	for {
		if err := s.Receive(r, 1<<30, 64<<10); err != nil {
			return err
		}
	}
}

// RoundTrip sends n bytes to a peer that echoes, and checks what comes back.
func RoundTrip(c io.ReadWriter, id uint32, n int) error {
	out, in := Stream{ID: id}, Stream{ID: id}
	if n <= 4<<10 {
		if err := out.Send(c, n, n); err != nil {
			return err
		}
		return in.Receive(c, n, n)
	}
	sent := Go(func() error { return out.Send(c, n, 256<<10) })
	if err := in.Receive(c, n, 64<<10); err != nil {
		return err
	}
	return sent.Err()
}

var echoBuffers = sync.Pool{New: func() any { return new([32749]byte) }}

// echo uses Read and Write alone. It waits with a small buffer, so that an
// idle connection's memory is the library's and not the test's.
func echo(c io.ReadWriter) error {
	// relay reports whether it filled buf, and so whether more may be waiting.
	relay := func(buf []byte) (bool, error) {
		n, err := c.Read(buf)
		if err == nil {
			_, err = c.Write(buf[:n])
		}
		return n == len(buf) && err == nil, err
	}
	for small := make([]byte, 251); ; {
		more, err := relay(small)
		if more {
			large := echoBuffers.Get().(*[32749]byte)
			for more {
				more, err = relay(large[:])
			}
			echoBuffers.Put(large)
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
