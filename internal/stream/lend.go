package stream

import (
	"errors"
	"io"
	"os"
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
	io.Reader
	Fill(limit int, fill func([]byte) int) (int, error)
	Drain(use func([]byte) int) (int, error)
	TryDrain(use func([]byte) int) int
	ZeroCopyForced() bool
}

// errNothingToLend is Drain's error while the next bytes are not on a link.
var errNothingToLend = errors.New("stream: the next bytes need a Read")

// Fill is sdp.Conn's on shared memory. Elsewhere it lends a buffer of its own and
// writes that, so it may return less than fill gave it, with an error.
func (s *Stream) Fill(limit int, fill func([]byte) int) (int, error) {
	s.wmu.Lock()
	defer s.wmu.Unlock()
	if leg := s.writeTo.Load(); leg != nil && !s.remote {
		n, err := leg.Fill(limit, fill)
		if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		if _, err := s.chooseRoute(true, true, true); n > 0 || err != nil {
			return n, err
		}
	}
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	n := fill(scratch[:min(limit, scratchLen)])
	if n == 0 {
		return 0, nil
	}
	return s.write([][]byte{scratch[:n]}, 0, n)
}

// Drain is sdp.Conn's while the direction is settled on a link.
func (s *Stream) Drain(use func([]byte) int) (int, error) {
	s.rmu.Lock()
	defer s.unlockReading()
	if leg := s.readFrom.Load(); leg != nil {
		if n, err := leg.Drain(use); err == nil {
			return n, nil
		}
	}
	return 0, errNothingToLend
}

// TryDrain is sdp.Conn's.
func (s *Stream) TryDrain(use func([]byte) int) int {
	if !s.rmu.TryLock() {
		return 0
	}
	defer s.unlockReading()
	if leg := s.readFrom.Load(); leg != nil {
		return leg.TryDrain(use)
	}
	return 0
}

// copyOnce copies what one Read gives.
func copyOnce(w io.Writer, r io.Reader) (n int, readErr, writeErr error) {
	scratch := scratchPool.Get().(*scratchBuffer)
	defer scratchPool.Put(scratch)
	if n, readErr = r.Read(scratch[:]); n > 0 {
		n, writeErr = w.Write(scratch[:n])
	}
	return n, readErr, writeErr
}

// ZeroCopyForced is sdp.Conn's.
func (s *Stream) ZeroCopyForced() bool { return s.config.Settings.ZeroCopy.Forced() && s.remote }
