package shm

import "math/bits"

// bulkRing is the writer's record of the ring that holds its long messages: the
// slot's own, or a wide one that it has borrowed from the segment.
type bulkRing struct {
	bytes []byte // its length is a power of two
	wide  uint32 // the number of the wide ring, from 1, or 0
	size  uint32 // how much of it the budget lets us use

	// Positions, which wrap at 2^32.
	head uint32 // after the last message
	tail uint32 // of the oldest message that may be in use

	slept bool // the writer has slept on a full ring since the tail last moved
}

func (r *bulkRing) length() uint32         { return uint32(len(r.bytes)) }
func (r *bulkRing) offset(p uint32) uint32 { return p & (r.length() - 1) }

// nextLap is the first position from the head on at which the ring starts.
func (r *bulkRing) nextLap() uint32 { return (r.head + r.length() - 1) &^ (r.length() - 1) }

// restart begins an empty ring again, which keeps light traffic on one warm page.
func (r *bulkRing) restart() {
	r.head = r.nextLap()
	r.tail = r.head
}

// grow doubles the usable part of the ring until that holds need bytes, and reports
// whether the budget and the ring allowed it.
func (r *bulkRing) grow(need uint32) bool {
	for r.size < need {
		if r.size == r.length() || ringBytes.Load()+int64(r.size) > ringBudget() {
			return false
		}
		ringBytes.Add(int64(r.size))
		r.size *= 2
	}
	return true
}

// bulkSpan is the room that a message of n bytes takes in a ring.
func bulkSpan(n int) uint32 { return uint32(bulkSkew+n+lineSize-1) &^ (lineSize - 1) }

func (l *Link) reserveBulk(n int) []byte {
	r := &l.ring
	span, at := bulkSpan(n), r.head
	// Asking what the peer has released costs a cache miss, so ask only for room,
	// or before touching another page or passing a place where the ring may end.
	if end := at + span; end-r.tail > r.length() || at^end >= uint32(min(pageSize, minRing)) {
		l.advanceTail()
		if !r.grow(r.offset(r.head) + span) {
			n = min(n, int(r.size)/2-lineSize)
			span = bulkSpan(n)
		}
		if at = r.head; r.offset(at)+span > r.size {
			at = r.nextLap()
		}
		if at+span-r.tail > r.length() {
			return nil
		}
	}
	l.reserved = at
	start := int(r.offset(at)) + bulkSkew
	if start+n > l.usage.bulk {
		l.usage.bulk = start + n
		l.touched()
	}
	return r.bytes[start : start+n : start+n]
}

// advanceTail catches up with what the peer has released.
func (l *Link) advanceTail() {
	r, before := &l.ring, l.tailSeen
	if l.tailSeen = l.peerReleased.Load(); l.tailSeen == l.sent {
		if r.slept {
			l.widen()
		}
		r.restart()
	} else if p, _ := l.out[l.outIndex(l.tailSeen)].loadWhere(); p-r.tail <= r.head-r.tail {
		r.tail = p
	}
	r.slept = r.slept && l.tailSeen == before
}

// widen trades the slot's own ring, which is empty, for a wide one if any is free.
// A reader that took a whole ring while its writer slept would have taken more.
func (l *Link) widen() {
	r, b := &l.ring, l.slot.block
	if r.size != bulkSize || r.wide != 0 {
		return
	}
	free := bits.TrailingZeros32(^b.wideTaken.Load())
	if free >= wideRings || b.wideTaken.Or(1<<free)&(1<<free) != 0 {
		return
	}
	punch(r.bytes)
	r.bytes, r.wide = bytesOf(&b.seg.wide[l.trunk.side][free]), uint32(free+1)
	l.usage.bulk = 0
}

func (l *Link) ownRing() []byte {
	return bytesOf(&l.slot.block.seg.bulk[l.slot.index%slotsPerSegment][l.trunk.side])
}

// shrinkRing gives back the pages and the budget of a ring that nobody reads.
func (l *Link) shrinkRing() {
	r := &l.ring
	if r.wide == 0 {
		punch(r.bytes)
	}
	l.trunk.giveBack(l.slot.block, r.share())
	r.bytes, r.wide, r.size = l.ownRing(), 0, minRing
	r.restart()
}

// A ringShare is what a link has beyond minRing: bytes of the budget, which are a
// multiple of minRing, plus the number of its wide ring.
type ringShare uint32

func (r *bulkRing) share() ringShare { return ringShare(r.size - minRing + r.wide) }
func (s ringShare) bytes() uint32    { return uint32(s) &^ (minRing - 1) }
func (s ringShare) wide() uint32     { return uint32(s) % minRing }

// giveBack returns a share of b's rings that the peer no longer reads.
func (t *trunk) giveBack(b *block, share ringShare) {
	if n := share.wide(); n != 0 {
		punch(bytesOf(&b.seg.wide[t.side][n-1]))
		b.wideTaken.And(^uint32(1 << (n - 1)))
	}
	if share != 0 {
		ringBytes.Add(-int64(share.bytes()))
	}
}

// leaveRing hands a closing link's share to its slot. The peer may go on reading
// until it has closed too.
func (l *Link) leaveRing() {
	if share := l.ring.share(); share != 0 {
		t := l.trunk
		t.mu.Lock()
		defer t.mu.Unlock()
		l.slot.leftover.Store(uint32(share))
		t.list(l.slot)
	}
}

func (s *slot) takeLeftover() ringShare { return ringShare(s.leftover.Swap(0)) }

// inheritRing takes over the pages that the slot's last link left in its ring.
func (l *Link) inheritRing() {
	share := l.slot.takeLeftover()
	if share.wide() != 0 {
		l.trunk.giveBack(l.slot.block, share)
	} else if share != 0 {
		l.ring.size += share.bytes()
		l.usage.bulk = int(l.ring.size)
		l.touched()
	}
}

// settleLeftover gives a closed link's share back once the peer has left the slot
// too. It reports whether nothing is left.
func (t *trunk) settleLeftover(s *slot) bool {
	t.mu.Lock()
	if t.freed || s.leftover.Load() == 0 {
		t.mu.Unlock()
		return true
	}
	if s.control().status[t.side.other()].ended.Load() == 0 && s.opening().step() == stepAccepted {
		t.mu.Unlock()
		return false
	}
	share := s.takeLeftover()
	t.holds++
	t.mu.Unlock()
	t.giveBack(s.block, share)
	t.dropHold()
	return true
}
