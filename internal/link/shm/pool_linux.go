package shm

import (
	"slices"

	"github.com/sdpnet/sdpnet/internal/config"
)

// slotPool is the dialer's record of the slots that it has no link on.
type slotPool struct {
	free    []*slot // the warmest last
	closing []*slot // the listener may not have let go yet; the newest last
}

func (p *slotPool) add(b *block) {
	for i := range b.slots {
		p.free = append(p.free, &b.slots[slotsPerSegment-1-i])
	}
}

// collect frees those of the newest n closing slots that the listener has left.
func (p *slotPool) collect(n int) {
	from := max(len(p.closing)-n, 0)
	kept := slices.DeleteFunc(p.closing[from:], func(s *slot) bool {
		if s.control().status[listener].ended.Load() == 0 {
			return false
		}
		s.stale = true
		p.free = append(p.free, s)
		return true
	})
	p.closing = p.closing[:from+len(kept)]
}

// take returns a free slot, or nil.
func (p *slotPool) take() *slot {
	p.collect(4)
	if len(p.free) == 0 {
		p.collect(len(p.closing))
	}
	if len(p.free) == 0 {
		return nil
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	s.stale = false
	return s
}

// takeStale removes up to n free slots that may still hold pages.
func (p *slotPool) takeStale(n int) (stale []*slot) {
	p.free = slices.DeleteFunc(p.free, func(s *slot) bool {
		if !s.stale || len(stale) == n {
			return false
		}
		s.stale, stale = false, append(stale, s)
		return true
	})
	return stale
}

// grow returns a slot for a dial that found none, in a new segment if need be.
func (t *Dialer) grow() (*slot, error) {
	t.growing.Lock()
	defer t.growing.Unlock()
	t.mu.Lock()
	s := t.pool.take()
	t.mu.Unlock()
	if s != nil {
		return s, nil
	}
	segments := len(*t.blocks.Load())
	if segments == maxSegments {
		return nil, config.RefusedLimit
	}
	seg, err := offerSegment(t.sock.fd, func(*segment) { t.theirs.announcement.Store(uint32(segments + 1)) })
	if err != nil {
		return nil, err
	}
	b := t.addBlock(seg)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.add(b)
	return t.pool.take(), nil
}

func (t *Dialer) linkClosed(l *Link) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.closing = append(t.pool.closing, l.slot)
	t.wakeJanitor()
}

// putUnaccepted takes back the slot of a dial that failed. It will be used last,
// because the listener may still be deciding on that dial.
func (t *Dialer) putUnaccepted(s *slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.stale = true
	t.pool.free = slices.Insert(t.pool.free, 0, s)
	t.wakeJanitor()
}

// unclaimed hears that the listener has left a slot which we had left before.
func (t *Dialer) unclaimed(*slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.wakeJanitor()
}

// sweep gives back the pages of free slots. It takes a few at a time out of the
// pool, so that dials neither wait for it nor run short.
func (t *Dialer) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &t.pool
	if t.freed {
		return
	}
	for _, s := range p.closing {
		s.control().status[dialer].armed.Store(armRoom) // the listener's Close then signals
	}
	p.collect(len(p.closing))
	t.holds++
	for stale := p.takeStale(16); len(stale) > 0; stale = p.takeStale(16) {
		t.mu.Unlock()
		for _, s := range stale {
			i := s.index % slotsPerSegment
			punch(bytesOf(&s.block.seg.cells[i]))
			punch(bytesOf(&s.block.seg.bulk[i]))
			t.giveBack(s.block, s.takeLeftover())
		}
		t.mu.Lock()
		p.free = append(p.free, stale...)
	}
	t.holds--
	t.tidy()
}
