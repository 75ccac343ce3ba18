package shm

import (
	"errors"
	"fmt"
	"io"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/poller"
)

// role is what differs between the two ends of a trunk. A [Dialer] and a
// [Listener] are the roles.
type role interface {
	// unclaimed deals with a signal for a slot that has no link at this end.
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
	role         role
	side         side
	sock         socket
	bell         bell
	entry        *poller.Entry
	ours, theirs *trunkSide

	blocks atomic.Pointer[[]*block] // replaced, never changed

	// The poller's own.
	sleeping bool
	arms     atomic.Uint32 // since the socket was last drained

	dead  atomic.Bool // the socket has ended
	cause error       // what a link gives then; set before dead

	retired atomic.Bool // takes no more dials

	mu      sync.Mutex
	links   int
	running bool // its goroutine has not returned
	freed   bool
	onEnd   func()
	janitor janitor
}

// block is a mapped segment, and our private record of its slots.
type block [slotsPerSegment]slot

type slot struct {
	seg   *segment
	index int // in the trunk
	link  atomic.Pointer[Link]

	// Under trunk.mu.
	generation uint32
	listed     bool // with the janitor
	stale      bool // free, and may still hold pages
}

func (s *slot) control() *control { return &s.seg.controls[s.index%slotsPerSegment] }

// init makes t the owner of its arguments. The caller starts run.
func (t *trunk) init(r role, us side, sock, direct socket, first *segment) {
	t.role, t.side, t.sock, t.running = r, us, sock, true
	t.bell.socket = direct
	t.bell.rungFn = t.bell.rung
	t.ours, t.theirs = &first.header.sides[us], &first.header.sides[us.other()]
	t.blocks.Store(new([]*block))
	t.addBlock(first)
	t.entry = poller.NewEntry((*source)(t))
}

func (t *trunk) addBlock(seg *segment) *block {
	old := *t.blocks.Load()
	b := new(block)
	for i := range b {
		b[i].seg, b[i].index = seg, len(old)*slotsPerSegment+i
	}
	blocks := append(old[:len(old):len(old)], b)
	t.blocks.Store(&blocks)
	return b
}

// signal puts s in the peer's ready set.
func (t *trunk) signal(s *slot) {
	t.theirs.ready[s.index/slotsPerSegment].Or(1 << (s.index % slotsPerSegment))
	if t.theirs.sleeping.Load() != 0 && t.theirs.sleeping.Swap(0) != 0 {
		ring(t.sock.fd)
	}
}

// source is a trunk as the poller sees it.
type source trunk

func (s *source) Poll() (hit bool) {
	t := (*trunk)(s)
	if t.sleeping {
		t.sleeping = false
		t.ours.sleeping.Store(0)
	}
	for i, b := range *t.blocks.Load() {
		if t.ours.ready[i].Load() == 0 {
			continue
		}
		set := t.ours.ready[i].Swap(0)
		hit = true
		// Overlap the cache misses of a batch.
		for set := set; set != 0; set &= set - 1 {
			if l := b[bits.TrailingZeros64(set)].link.Load(); l != nil {
				if c := l.awaited.Load(); c != nil {
					cpu.PrefetchRead(c.first())
				}
			}
		}
		for ; set != 0; set &= set - 1 {
			s := &b[bits.TrailingZeros64(set)]
			if l := s.link.Load(); l != nil {
				l.notify()
			} else {
				t.role.unclaimed(s)
			}
		}
	}
	return hit
}

func (s *source) Sleep() bool {
	t := (*trunk)(s)
	t.sleeping = true
	t.arms.Add(1)
	t.ours.sleeping.Store(1)
	for i := range *t.blocks.Load() {
		if t.ours.ready[i].Load() != 0 {
			return false
		}
	}
	return true
}

// run waits on the trunk's socket until it ends.
func (t *trunk) run() {
	var cause error
	err := t.sock.raw.Read(func(uintptr) bool {
		if cause = t.readNews(); cause == nil {
			t.entry.Rung()
			if hungUp(t.sock.fd) {
				cause = io.EOF
			}
		}
		return cause != nil
	})
	if err != nil {
		cause = fmt.Errorf("waiting on the trunk: %s: %w", err.Error(), unix.ECONNRESET)
	}
	t.retired.Store(true)
	t.cause = cause
	t.dead.Store(true)
	t.entry.Close()
	if errors.Is(cause, io.EOF) {
		_ = unix.Shutdown(t.sock.fd, unix.SHUT_RDWR)
	}
	t.notifyAll()

	t.mu.Lock()
	t.running = false
	onEnd := t.onEnd
	t.tidy()
	t.mu.Unlock()
	if onEnd != nil {
		onEnd()
	}
}

// readNews reads the socket if there is a reason to.
func (t *trunk) readNews() error {
	if !t.role.checkAnnouncement() && t.arms.Load() < ringsPerDrain {
		return nil
	}
	t.arms.Store(0)
	var tokens [8 * ringsPerDrain]byte
	// More than an honest peer sends. What is left waits for its next ring.
	for range 2 * maxSegments {
		n, fd, err := receive(t.sock.fd, tokens[:])
		switch {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case !errors.Is(err, errNoDescriptor) && (err != nil || n == 0):
			return io.EOF
		case err != nil || fd >= 0:
			if err := t.role.takeDescriptor(fd); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *trunk) notifyAll() {
	for _, b := range *t.blocks.Load() {
		for i := range b {
			if l := b[i].link.Load(); l != nil {
				l.notify()
			}
		}
	}
}

// OnEnd arranges for f to be called once the trunk has ended.
func (t *trunk) OnEnd(f func()) {
	t.mu.Lock()
	running := t.running
	t.onEnd = f
	t.mu.Unlock()
	if !running {
		go f()
	}
}

// Retired reports whether the trunk takes no more dials.
func (t *trunk) Retired() bool { return t.retired.Load() }

func (t *trunk) dropLink() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.links--
	t.tidy()
}

// tidy takes the next step toward freeing a trunk that has no links. The
// mappings and descriptors outlive the goroutine and every link.
func (t *trunk) tidy() {
	switch {
	case t.links > 0 || t.freed:
	case !t.running:
		t.freed = true
		t.janitor.stop()
		blocks := *t.blocks.Load()
		for _, b := range blocks {
			b[0].seg.unmap()
		}
		t.role.released(len(blocks) - 1)
		go t.closeSockets()
	case t.retired.Load():
		_ = unix.Shutdown(t.sock.fd, unix.SHUT_RDWR) // run sees that
	default:
		t.role.emptied()
	}
}

// closeSockets can block for as long as the peer likes: it closes the descriptors
// that lie unread in them too, and one may linger. So it runs by itself, and holds
// the trunk's last share of the quota.
func (t *trunk) closeSockets() {
	t.sock.file.Close()
	t.bell.file.Close()
	t.role.released(1)
}

// handshakeLimit bounds each end's wait for the other in a handshake, when
// nothing else does.
const handshakeLimit = 10 * time.Second
