package shm

import (
	"fmt"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// Link is one connection's slot in a trunk. It is a link.Link and a link.Sleeper.
type Link struct {
	trunk *trunk
	slot  *slot
	entry *poller.Entry // of the slot's lane
	stamp uint64        // generation<<32

	ours, theirs *status
	released     *atomic.Uint32 // ours
	peerReleased *atomic.Uint32

	// Sending. Message 0 each way is the handshake's.
	out      *[cellCount]cell
	sent     uint32
	outBase  uint32 // the number of a message that went in cell 0
	ring     bulkRing
	tailSeen uint32 // peerReleased when the ring's tail was worked out
	reserved uint32 // the bulk position of the reservation
	inBulk   bool   // the reservation is in the bulk ring

	active         bool   // it has sent since it last gave up all its cells
	awake          bool   // it has sent since it was last found dormant
	sentAtDormancy uint32 // sent, at the last look for dormant links

	// Receiving.
	in         *[cellCount]cell
	inBulkRing []byte
	received   uint32
	inBase     uint32 // the number of a message that came in cell 0
	freed      uint32

	// What a goroutine that waits without the engine's lock is looking for.
	spinFor, sleepFor watch
	spinner           poller.Spinner

	// sentInARow counts the messages sent since the last one came. After a few of
	// them, an answer may be due.
	sentInARow uint32
	flowing    bool // the current spin follows one of the peer's messages

	// awaited describes what the last Arm is waiting for. It is zero once notified.
	awaited atomic.Uint32

	relay atomic.Pointer[relay] // that has woken it, until it passes that on

	usage   usage
	needed  func() bool  // see Anchor
	handler atomic.Value // link.Handler
	opening atomic.Pointer[chan struct{}]
	port    uint16

	// trimWaits says that the janitor has left the link until the peer reads.
	trimWaits atomic.Bool
}

var (
	_ link.Link        = (*Link)(nil)
	_ link.Sleeper     = (*Link)(nil)
	_ link.LongSpinner = (*Link)(nil)
	_ link.ReadTracker = (*Link)(nil)
	_ link.Trimmer     = (*Link)(nil)
)

func newLink(t *trunk, s *slot, generation uint32) *Link {
	us, them, i := t.side, t.side.other(), s.index%slotsPerSegment
	ctl, seg := s.control(), s.block.seg
	l := &Link{
		trunk: t, slot: s, entry: s.block.lane.entry, stamp: uint64(generation) << 32,
		ours: &ctl.status[us], theirs: &ctl.status[them],
		released: &ctl.progress[us].released, peerReleased: &ctl.progress[them].released,
		out: &seg.cells[i][us],
		in:  &seg.cells[i][them], inBulkRing: bytesOf(&seg.bulk[i][them]),
		sent: 1, received: 1, freed: 1,
	}
	l.ring = bulkRing{bytes: l.ownRing(), size: minRing}
	return l
}

// Start implements link.Link.
func (l *Link) Start(h link.Handler) {
	l.handler.Store(h)
	if l.ours.nudged.Load() != 0 {
		go h.Notify() // it came when there was nobody to tell
	}
}

// notify passes an event on to the engine, or to a dial that is waiting. It
// returns what was awaited.
func (l *Link) notify() (awaited uint32) {
	// The arm stays up while it is used, which spares both ends a cache miss for
	// each message. Whoever is still waiting arms again after this.
	if awaited = l.awaited.Swap(0); awaited == 0 {
		l.disarm()
		// If l has closed since the caller found it, that arm was its successor's.
		if next := l.slot.link.Load(); next != l && next != nil {
			next.notify()
		}
	}
	if l.trimWaits.Load() && l.trimWaits.Swap(false) {
		l.trunk.listWithJanitor(l.slot)
	}
	if h, ok := l.handler.Load().(link.Handler); ok {
		h.Notify()
	} else if ch := l.opening.Load(); ch != nil {
		select {
		case *ch <- struct{}{}:
		default:
		}
	}
	return awaited
}

func (l *Link) disarm() {
	if l.ours.armed.Load()&armMessage != 0 {
		l.ours.armed.And(^uint32(armMessage))
	}
}

func (l *Link) ended() bool { return l.theirs.ended.Load() != 0 || l.trunk.dead.Load() }

// Reserve implements link.Link.
func (l *Link) Reserve(n int) []byte {
	if l.ended() {
		return nil
	}
	if mayRewind(l.outIndex(l.sent)) {
		l.rewindIfEmpty()
	}
	if l.inBulk = n > inlineSize; !l.inBulk {
		return l.out[l.outIndex(l.sent)].inline[:n]
	}
	return l.reserveBulk(min(n, maxMessage))
}

// Commit implements link.Link. Holding a message back would save nothing here.
func (l *Link) Commit(n int, _ bool) {
	r := &l.ring
	at := r.head
	if l.inBulk {
		at = l.reserved
		r.head = at + bulkSpan(n)
	}
	c := &l.out[l.outIndex(l.sent)]
	length := uint32(n)
	if n > inlineSize {
		length |= r.wide << wideShift
	} else if l.inBulk {
		copy(c.inline[:n], r.bytes[r.offset(at)+bulkSkew:])
	}
	c.where = uint64(at)<<32 | uint64(length)
	c.stamp.Store(l.stamp | uint64(l.sent))
	l.sent++
	l.sentInARow++
	if l.theirs.armed.Load()&(armMessage|armDirect) != 0 {
		l.wakePeer(armMessage | armDirect)
	}
	if awaited := l.awaited.Load(); awaited != 0 {
		l.expectAnswer(awaited)
	}
	// In a conversation that stays on one page, this would cost distant cores a fifth of their rate.
	if !l.conversing() {
		cpu.PrefetchWrite(l.out[l.outIndex(l.sent+prefetchAhead)].first())
	}
	if l.outIndex(l.sent)&(cellsPerPage-1) == 0 {
		l.enterCellPage()
	}
	if !l.active {
		l.activate()
	}
}

const prefetchAhead = 4

// cellsPerPage is a power of two.
var cellsPerPage = uint32(min(pageSize/cellSize, cellCount))

// wakePeer wakes whoever has armed any of the bits.
func (l *Link) wakePeer(bits uint32) {
	armed := l.theirs.armed.Load() & bits
	if once := armed &^ armMessage; once != 0 {
		armed = l.theirs.armed.And(^once) & armed
	}
	if armed&armDirect != 0 && l.trunk.theirs.wantsRing() {
		l.trunk.bell.ring()
	}
	if armed&^armDirect != 0 {
		l.trunk.signal(l.slot)
	}
}

// Flush implements link.Link.
func (l *Link) Flush() {}

// Next implements link.Link.
func (l *Link) Next() ([]byte, error) {
	c := l.find(l.received, l.inIndex())
	if c == nil {
		// The peer's last message comes before its end, so look again after it.
		if !l.ended() {
			return nil, nil
		}
		if c = l.find(l.received, l.inIndex()); c == nil {
			return nil, l.endError()
		}
	}
	if c == &l.in[0] {
		l.inBase = l.received
	}
	l.received++
	l.sentInARow = 0
	return l.message(c, l.trunk.side.other(), l.inBulkRing)
}

// message returns the bytes of one of writer's cells. ring is the slot's own for that side.
func (l *Link) message(c *cell, writer side, ring []byte) ([]byte, error) {
	at, n := c.loadWhere()
	if n <= inlineSize {
		return c.inline[:n:n], nil
	}
	if wide := n >> wideShift; wide-1 < wideRings {
		ring, n = bytesOf(&l.slot.block.seg.wide[writer][wide-1]), n&(1<<wideShift-1)
	}
	size := uint32(len(ring))
	start := at&(size-1) + bulkSkew
	if n > maxMessage || start+n > size {
		return nil, fmt.Errorf("peer sent a message of %d bytes at offset %d, against limits of %d and %d: %w",
			n, start, maxMessage, size, syscall.EPROTO)
	}
	return ring[start : start+n : start+n], nil
}

func (l *Link) endError() error {
	switch l.theirs.ended.Load() {
	case endedGracefully:
		return io.EOF
	case 0:
		return l.trunk.cause
	}
	return syscall.ECONNRESET
}

// Claims implements link.ReadTracker.
func (l *Link) Claims() (ours, theirs *atomic.Uint64) {
	progress := &l.slot.control().progress
	return &progress[l.trunk.side].claim, &progress[l.trunk.side.other()].claim
}

// SeeReleases implements link.ReadTracker.
func (l *Link) SeeReleases() { l.advanceTail() }

// ReadMark implements link.ReadTracker.
func (l *Link) ReadMark() *link.Mark { return &l.slot.control().progress[l.trunk.side].mark }

// PeerMark implements link.ReadTracker.
func (l *Link) PeerMark() (mark link.Mark, died bool) {
	return l.slot.control().progress[l.trunk.side.other()].mark, l.theirs.ended.Load() == 0
}

// Sent implements link.ReadTracker.
func (l *Link) Sent(age int) []byte {
	number := l.sent - 1 - uint32(age)
	c := &l.out[l.outIndex(number)]
	if age >= cellCount || c.stamp.Load() != l.stamp|uint64(number) {
		return nil
	}
	m, _ := l.message(c, l.trunk.side, l.ownRing()) // only the peer can have spoilt it
	return m
}

// Release implements link.Link.
func (l *Link) Release(n int) {
	l.freed += uint32(n)
	if l.theirs.armed.Load()&armRoom != 0 && int32(l.theirs.roomAt.Load()-l.freed) > 0 {
		l.released.Store(l.freed)
		return // the peer sleeps on, so its Nudge stands
	}
	if l.ours.nudged.Load() != 0 {
		l.ours.nudged.Store(0)
	}
	l.released.Store(l.freed)
	if l.theirs.armed.Load()&armRoom != 0 {
		l.wakePeer(armRoom)
	}
}

// Posted implements link.Link.
func (l *Link) Posted() int { return cellCount - int(l.received-l.freed) }

// RecvSize implements link.Link.
func (l *Link) RecvSize() int { return maxMessage }

// Pressure implements link.Link.
func (l *Link) Pressure() link.Pressure {
	if l.ours.nudged.Load() != 0 {
		return link.PeerWaiting
	}
	return link.Relaxed
}

// Nudge implements link.Link.
func (l *Link) Nudge() {
	l.theirs.nudged.Store(1)
	l.trunk.signal(l.slot)
}

// Close implements link.Link. It never waits: what was committed is in memory
// that the peer has mapped.
func (l *Link) Close(how link.End) {
	ended := uint32(endedByReset)
	if how == link.Graceful {
		ended = endedGracefully
	}
	t := l.trunk
	l.spinner.End()
	l.leaveRing()
	// From the store on, the dialer may open the slot again. What we do to the
	// new connection after that can only wake it for nothing.
	l.slot.link.Store(nil)
	l.ours.ended.Store(ended)
	if l.theirs.armed.Load() != 0 {
		l.wakePeer(armMessage | armRoom | armDirect)
	}
	t.role.linkClosed(l)
	releaseLink()
	t.dropHold()
}
