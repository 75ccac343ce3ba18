package shm

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
)

// handshakeLimit bounds each end's wait for the other in a handshake, when
// nothing else does.
const handshakeLimit = 10 * time.Second

// role is what differs between the two ends of a trunk. A [Dialer] and a
// [Listener] are the roles.
type role interface {
	// unclaimed deals with a signal for a slot that has no link at this end. It
	// runs in a poller, so it must not block.
	unclaimed(s *slot)
	// checkAnnouncement acts on the word that the peer writes in our header. It
	// reports whether that word says that the socket holds a descriptor.
	checkAnnouncement() bool
	// takeDescriptor owns fd, which came on the socket. It is negative if this
	// process had no room for it. An error ends the trunk.
	takeDescriptor(fd int) error
	// linkClosed follows the Close of a link.
	linkClosed(l *Link)
	// emptied runs under trunk.mu, when a trunk that takes dials has no link.
	emptied()
	// sweep does the role's share of the janitor's work.
	sweep()
	// released says that n segments are no longer held.
	released(n int)
}

// trunk is one end of what a dialing process and a listener share.
type trunk struct {
	role  role
	side  side
	terms terms
	sock  *socket
	bell  bell

	// The first segment's header, which holds the announcements.
	ours, theirs *trunkSide

	// These grow under mu. The slices are replaced, never changed.
	blocks atomic.Pointer[[]*block]
	lanes  atomic.Pointer[[]*lane]

	dead  atomic.Bool // the socket has ended
	cause error       // what a link gives then; set before dead

	retired atomic.Bool // takes no more dials

	// Every message reads the fields above, so those that change stand apart.
	_ [lineSize]byte

	arms atomic.Uint32 // how often a lane has asked for the doorbell since the socket was last read

	// mu is never held across a call that maps, unmaps or frees memory.
	mu      sync.Mutex
	holds   int  // links, and goroutines that use the mappings without one
	running bool // its goroutine has not returned
	freed   bool
	onEnd   []func()
	janitor janitor

	dormancy dormancy
}

// block is a mapped segment, and our private record of its slots.
type block struct {
	seg  *segment
	lane *lane

	// Where the peer's lane for this segment takes its signals.
	peerReady    *atomic.Uint64
	peerSleeping *atomic.Uint32

	wideTaken atomic.Uint32 // a bit for each of our wide rings that is lent

	slots [slotsPerSegment]slot
}

type slot struct {
	block *block
	index int // in the trunk
	link  atomic.Pointer[Link]

	// leftover is the ringShare that the slot's last link has left.
	leftover atomic.Uint32

	// unanswered counts the signals that the listener has yet to look at.
	unanswered atomic.Uint32

	generation uint32 // of the dialer's last use; it belongs to whoever took the slot

	// Under trunk.mu.
	listed bool // with the janitor
	stale  bool // free, and may still hold pages
}

func (s *slot) control() *control { return &s.block.seg.controls[s.index%slotsPerSegment] }

// init makes t the owner of its arguments. The caller starts run.
func (t *trunk) init(r role, us side, agreed terms, sock, direct *socket, first *segment) {
	t.role, t.side, t.terms, t.sock, t.running = r, us, agreed, sock, true
	t.bell.socket = direct
	t.bell.rungFn = t.bell.rung
	t.ours, t.theirs = &first.header.sides[us], &first.header.sides[us.other()]
	t.blocks.Store(new([]*block))
	t.lanes.Store(new([]*lane))
	t.addBlock(first)
}

// appendTo replaces the slice that p points to with a longer one.
func appendTo[T any](p *atomic.Pointer[[]T], item T) {
	longer := append(slices.Clip(*p.Load()), item)
	p.Store(&longer)
}

func (t *trunk) addBlock(seg *segment) *block {
	t.mu.Lock()
	defer t.mu.Unlock()
	b, index := &block{seg: seg}, len(*t.blocks.Load())
	for i := range b.slots {
		b.slots[i].block, b.slots[i].index = b, index*slotsPerSegment+i
	}

	peerLanes, first := t.terms.lanes[t.side.other()], seg
	if index >= peerLanes {
		first = (*t.blocks.Load())[index%peerLanes].seg
	}
	theirs := &first.header.sides[t.side.other()]
	b.peerReady, b.peerSleeping = &theirs.ready[index/peerLanes], &theirs.sleeping

	ourLanes := t.terms.lanes[t.side]
	if index < ourLanes {
		ln := newLane(t, &seg.header.sides[t.side])
		if t.dead.Load() {
			ln.entry.Close() // run has closed the others
		}
		appendTo(&t.lanes, ln)
	}
	b.lane = (*t.lanes.Load())[index%ourLanes]
	appendTo(&b.lane.blocks, b)
	appendTo(&t.blocks, b)
	return b
}

// run waits on the trunk's socket until it ends.
func (t *trunk) run() {
	var cause error
	err := t.sock.raw.Read(func(uintptr) bool {
		cause = t.serve()
		return cause != nil
	})
	if err != nil {
		cause = brokenSocket(err)
	}
	t.retired.Store(true)
	t.cause = cause
	t.mu.Lock()
	t.dead.Store(true)
	t.mu.Unlock()
	for _, ln := range *t.lanes.Load() {
		ln.entry.Close()
	}
	// For any other cause the peer must not hear of the end before each link has
	// been reset, or it would take it for our death, and perhaps for end of file.
	if errors.Is(cause, io.EOF) {
		_ = unix.Shutdown(t.sock.fd, unix.SHUT_RDWR)
	}
	t.notifyAll()

	t.mu.Lock()
	t.running = false
	onEnd := t.onEnd
	t.tidy()
	t.mu.Unlock()
	for _, f := range onEnd {
		f()
	}
}

// brokenSocket is the cause for links whose peer may well be alive and writing.
func brokenSocket(err error) error {
	return fmt.Errorf("waiting on the trunk: %s: %w", err.Error(), unix.ECONNRESET)
}

// serve deals with a wake-up from the socket. An error ends the trunk, and is
// io.EOF only if an end has shut the socket down.
func (t *trunk) serve() error {
	for first := true; ; first = false {
		if t.role.checkAnnouncement() || t.arms.Load() >= t.sock.ringsPerDrain {
			if err := t.readSocket(); err != nil {
				return err
			}
		}
		served := true
		for _, ln := range *t.lanes.Load() {
			if first && ln.ours.sleeping.Load() == 0 {
				ln.entry.Woken()
			}
			served = ln.serve() && served
		}
		switch gone, err := hungUp(t.sock.fd); {
		case gone:
			return io.EOF
		case err != nil:
			// Reading costs the peer a wake-up, but it tells the same.
			if err := t.readSocket(); err != nil {
				return err
			}
			for _, ln := range *t.lanes.Load() {
				served = ln.serve() && served // the reading may have taken its ring
			}
		}
		if served {
			return nil
		}
		runtime.Gosched()
	}
}

// readSocket takes the rings and the descriptors that lie in the socket.
func (t *trunk) readSocket() error {
	t.arms.Store(0)
	var tokens [8 * maxRingsPerDrain]byte
	// This is more than an honest peer sends. What is left waits for its next ring.
	for range 2 * maxSegments {
		n, fd, err := host.Receive(t.sock.fd, tokens[:])
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case errors.Is(err, host.ErrNoRoom), err == nil && fd >= 0:
			if err := t.role.takeDescriptor(fd); err != nil {
				return err
			}
		case errors.Is(err, unix.ECONNRESET), err == nil && n == 0:
			return io.EOF // a peer that leaves rings unread ends with a reset
		case err != nil && !errors.Is(err, unix.EINTR):
			return brokenSocket(err)
		}
	}
	return nil
}

func (t *trunk) notifyAll() {
	for _, b := range *t.blocks.Load() {
		for i := range b.slots {
			if l := b.slots[i].link.Load(); l != nil {
				l.notify()
			}
		}
	}
}

// OnEnd arranges for f to be called once the trunk has ended.
func (t *trunk) OnEnd(f func()) {
	t.mu.Lock()
	running := t.running
	t.onEnd = append(t.onEnd, f)
	t.mu.Unlock()
	if !running {
		go f()
	}
}

// Retired reports whether the trunk takes no more dials.
func (t *trunk) Retired() bool { return t.retired.Load() }

// hold keeps the mappings until dropHold. The caller has a hold already, or runs
// in one of the trunk's lanes.
func (t *trunk) hold() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.holds++
}

func (t *trunk) dropHold() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.holds--
	t.tidy()
}

// tidy takes the next step toward freeing a trunk that has no holds. The
// mappings and descriptors outlive the goroutine and every link.
func (t *trunk) tidy() {
	switch {
	case t.holds > 0 || t.freed:
	case !t.running:
		t.freed = true
		t.janitor.stop()
		t.dormancy.stop()
		go t.free()
	case t.retired.Load():
		_ = unix.Shutdown(t.sock.fd, unix.SHUT_RDWR) // run sees that
	default:
		t.role.emptied()
	}
}

// free runs by itself, as unmapping takes time.
func (t *trunk) free() {
	blocks := *t.blocks.Load()
	for _, b := range blocks {
		b.seg.unmap()
		for i := range b.slots {
			ringBytes.Add(-int64(b.slots[i].takeLeftover().bytes())) // the peer may still read the pages
		}
	}
	t.sock.file.Close()
	t.bell.file.Close()
	t.role.released(len(blocks))
}
