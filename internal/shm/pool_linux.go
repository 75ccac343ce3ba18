package shm

import (
	"slices"

	"github.com/sdpnet/sdpnet/internal/setup"
)

// slotPool is the dialer's record of the slots that it has no link on.
type slotPool struct {
	free    []*slot // the warmest last
	closing []*slot // the listener may not have let go yet; the newest last
	stale   bool    // some free slot is
	rescans int
}

func (p *slotPool) add(b *block) {
	for i := range b {
		p.free = append(p.free, &b[len(b)-1-i])
	}
}

// collect frees those of the newest n closing slots that the listener has left.
func (p *slotPool) collect(n int) {
	from := max(len(p.closing)-n, 0)
	kept := slices.DeleteFunc(p.closing[from:], func(s *slot) bool {
		if s.control().status[listener].ended.Load() == 0 {
			return false
		}
		p.release(s)
		return true
	})
	p.closing = p.closing[:from+len(kept)]
}

func (p *slotPool) release(s *slot) {
	s.stale, p.stale = true, true
	p.free = append(p.free, s)
}

func (t *Dialer) takeSlot() (*slot, error) {
	p := &t.pool
	p.collect(4)
	if len(p.free) == 0 {
		p.collect(len(p.closing))
	}
	if len(p.free) == 0 {
		if len(*t.blocks.Load()) == maxSegments {
			return nil, setup.RefusedLimit
		}
		seg, err := offerSegment(t.sock.fd, t)
		if err != nil {
			return nil, err
		}
		p.add(t.addBlock(seg))
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	s.stale = false
	return s, nil
}

// putSlot takes back a slot, which is free at once if it was never accepted.
func (t *Dialer) putSlot(s *slot, unused bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if unused {
		t.pool.release(s)
	} else {
		t.pool.closing = append(t.pool.closing, s)
	}
	t.pool.rescans = 0
	t.wakeJanitor()
}

// sweepPool gives back the pages of free slots.
func (t *Dialer) sweepPool() {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := &t.pool
	if t.freed {
		return
	}
	p.collect(len(p.closing))
	// Few at a time, as dials wait for the lock.
	for at, punched := 0, 0; p.stale && !t.freed; at++ {
		if at >= len(p.free) {
			p.stale = false
		} else if s := p.free[at]; s.stale {
			s.stale = false
			i := s.index % slotsPerSegment
			punch(bytesOf(&s.seg.cells[i]))
			punch(bytesOf(&s.seg.bulk[i]))
			if punched++; punched%16 == 0 {
				t.mu.Unlock()
				t.mu.Lock() //nolint:staticcheck // the gap is the point
			}
		}
	}
	// A listener that closes late does not tell us, so look for a while.
	if p.rescans++; len(p.closing) > 0 && p.rescans < maxRescans {
		t.wakeJanitor()
	}
}

const maxRescans = 120
