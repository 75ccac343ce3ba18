package stream

import (
	"errors"
	"io"
	"sync"
)

const scratchLen = 64 << 10

type scratchBuffer = [scratchLen]byte

var scratchPool = sync.Pool{New: func() any { return new(scratchBuffer) }}

// BufferedCopy is io.Copy with a pooled buffer, and without w's ReadFrom.
func BufferedCopy(w io.Writer, r io.Reader) (int64, error) {
	buf := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{w}, r, buf[:])
}

// Lender is a connection that lends its own buffers, as sdp.Conn describes.
type Lender interface {
	Fill(limit int, fill func([]byte) int) (int, error)
	Drain(use func([]byte) int) (int, error)
	TryDrain(use func([]byte) int) int
	ZeroCopyForced() bool
}

// Fill is sdp.Conn's on shared memory. Elsewhere it lends a buffer of its own and
// writes that, so it may return less than fill gave it, with an error.
func (s *Stream) Fill(limit int, fill func([]byte) int) (int, error) {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	defer s.openShortcut()
	if l := s.out.local.Load(); l != nil {
		if n, err := l.conn.Fill(limit, fill); err == nil {
			return n, nil
		}
	}
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	n := fill(scratch[:min(limit, scratchLen)])
	if n == 0 {
		return 0, nil
	}
	return s.write(scratch[:n])
}

// Drain is sdp.Conn's.
func (s *Stream) Drain(use func([]byte) int) (int, error) {
	s.rmu.Lock()
	defer s.rmu.Unlock()
	in := &s.in
	for len(in.ready) == 0 && in.link != nil {
		n, err := in.link.conn.Drain(use)
		if err != nil {
			err = s.linkReadFailed(in.link, err)
		}
		if !errors.Is(err, errAgain) {
			return n, err
		}
	}
	if len(in.ready) == 0 {
		scratch := scratchPool.Get().(*scratchBuffer)
		defer scratchPool.Put(scratch)
		n, err := s.read(scratch[:], true)
		if err != nil {
			return 0, err
		}
		in.ready = append(in.ready, scratch[:n]...)
	} else if err := s.interrupted(&s.reading); err != nil {
		return 0, err
	}
	n := use(in.ready)
	s.consumeReady(n)
	return n, nil
}

// TryDrain is sdp.Conn's.
func (s *Stream) TryDrain(use func([]byte) int) (n int) {
	if !s.rmu.TryLock() {
		return 0
	}
	defer s.rmu.Unlock()
	switch in := &s.in; {
	case len(in.ready) > 0 && s.interrupted(&s.reading) == nil:
		n = use(in.ready)
		s.consumeReady(n)
	case len(in.ready) == 0 && in.link != nil:
		n = in.link.conn.TryDrain(use)
	}
	return n
}

// ZeroCopyForced is sdp.Conn's.
func (s *Stream) ZeroCopyForced() bool {
	return s.config.Settings.ZeroCopy.Forced() && s.config.Pairing.Transport().Remote()
}
