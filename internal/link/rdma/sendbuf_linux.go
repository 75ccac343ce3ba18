package rdma

import (
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
)

const (
	sizeClasses = 4

	// trimEvery is how soon a link that has stopped sending begins to give its
	// send buffers back.
	trimEvery = 50 * time.Millisecond
)

// classOf numbers the pool's sizes: the smallest that holds n, or the largest.
func classOf(n int) int {
	c := 0
	for c < sizeClasses-1 && bufpool.MinSize<<(2*c) < n {
		c++
	}
	return c
}

// flight is a buffer that the device may read until request seq is complete.
type flight struct {
	buffer bufpool.Buffer
	seq    uint32
}

// sendBuffers are the buffers that a link has borrowed for sending. It keeps
// them while it is busy, which spares it the pool's lock and the wiping.
type sendBuffers struct {
	own     bufpool.Buffer // never given back, so that the link can always go on
	flights []flight       // oldest first
	spare   [sizeClasses][]bufpool.Buffer
	held    int  // bytes, own included
	short   bool // the pool has refused, so buffers should come back soon

	used      [sizeClasses]bool // since the last trim
	trimming  bool
	trimTimer *time.Timer
}

func (s *sendBuffers) start(own bufpool.Buffer) {
	s.own, s.held = own, len(own.Bytes())
	s.keep(own)
}

func (s *sendBuffers) keep(b bufpool.Buffer) {
	c := classOf(len(b.Bytes()))
	s.spare[c] = append(s.spare[c], b)
}

func (t *sender) unreserve() {
	if t.backing != (bufpool.Buffer{}) {
		t.keep(t.backing)
	}
	t.reserved, t.backing = nil, bufpool.Buffer{}
}

// land takes back the buffers of the requests up to done.
func (s *sendBuffers) land(done uint32) {
	n := 0
	for ; n < len(s.flights) && int32(done-s.flights[n].seq) >= 0; n++ {
		s.keep(s.flights[n].buffer)
	}
	s.flights = slices.Delete(s.flights, 0, n)
}

// takeBuffer returns a buffer for n bytes or fewer. It returns the zero value
// only if some are in flight.
func (l *Link) takeBuffer(n int, done uint32) bufpool.Buffer {
	s := &l.tx.sendBuffers
	s.land(done)
	if !s.trimming {
		l.trimSoon()
	}
	for c := classOf(n); c >= 0; c-- {
		s.used[c] = true
		if last := len(s.spare[c]) - 1; last >= 0 {
			b := s.spare[c][last]
			s.spare[c] = s.spare[c][:last]
			return b
		}
		b, ok := l.work.pool.TryGet(bufpool.Send, bufpool.MinSize<<(2*c))
		if s.short = !ok; ok {
			s.held += len(b.Bytes())
			return b
		}
		// With enough on its way, waiting for it beats sending crumbs.
		if len(s.flights) >= 2 && len(s.flights[0].buffer.Bytes()) >= bufpool.MinSize<<(2*c) {
			break
		}
	}
	return bufpool.Buffer{}
}

// sending notes that request seq uses b.
func (l *Link) sending(b bufpool.Buffer, seq uint32) {
	s := &l.tx.sendBuffers
	s.flights = append(s.flights, flight{b, seq})
	if !s.trimming {
		l.trimSoon()
	}
}

func (l *Link) trimSoon() {
	s := &l.tx.sendBuffers
	s.trimming = true
	if s.trimTimer == nil {
		s.trimTimer = time.AfterFunc(trimEvery, l.trim)
	} else {
		s.trimTimer.Reset(trimEvery)
	}
}

// trim gives back the buffers of the sizes that have fallen out of use.
func (l *Link) trim() {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	t.trimming, t.short = false, false
	if t.stopped {
		return
	}
	t.land(t.done.Load())
	if len(t.flights) > 0 && !t.used[classOf(len(t.flights[0].buffer.Bytes()))] {
		l.signalAll()
		l.flush()
	}
	again := len(t.flights) > 0 && l.cause.Load() == nil
	for c := range t.spare {
		if t.used[c] {
			t.used[c], again = false, true
			continue
		}
		t.spare[c] = slices.DeleteFunc(t.spare[c], func(b bufpool.Buffer) bool {
			if b == t.own {
				return false
			}
			t.held -= len(b.Bytes())
			l.work.pool.Put(b)
			return true
		})
	}
	if again {
		l.trimSoon()
	}
}

// free returns every buffer, once the queue pair is destroyed.
func (t *sender) free(pool *bufpool.Pool) {
	t.unreserve()
	t.land(t.queued)
	for c, spare := range t.spare {
		for _, b := range spare {
			pool.Put(b)
		}
		t.spare[c] = nil
	}
}
