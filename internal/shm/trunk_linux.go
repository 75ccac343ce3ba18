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

// Trunk is one end of what a dialing process and a listener share.
type Trunk struct {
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

	acceptor Acceptor // the listener's
	user     uint32

	mu      sync.Mutex
	links   int
	running bool // its goroutine has not returned
	freed   bool
	onEnd   func()
	pool    slotPool // the dialer's
	janitor janitor
}

// block is a mapped segment, and our private record of its slots.
type block [slotsPerSegment]slot

type slot struct {
	seg   *segment
	index int // in the trunk
	link  atomic.Pointer[Link]

	// Under Trunk.mu.
	generation uint32
	listed     bool // with the janitor
	stale      bool // free, and may still hold pages
}

func (s *slot) control() *control { return &s.seg.controls[s.index%slotsPerSegment] }

// newTrunk returns a trunk that owns its arguments. The caller starts run.
func newTrunk(us side, sock, direct socket, first *segment) *Trunk {
	t := &Trunk{side: us, sock: sock, running: true}
	t.bell.socket = direct
	t.bell.rungFn = t.bell.rung
	t.ours, t.theirs = &first.header.sides[us], &first.header.sides[us.other()]
	t.blocks.Store(new([]*block))
	t.addBlock(first)
	t.entry = poller.NewEntry((*source)(t))
	return t
}

func (t *Trunk) addBlock(seg *segment) *block {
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
func (t *Trunk) signal(s *slot) {
	t.theirs.ready[s.index/slotsPerSegment].Or(1 << (s.index % slotsPerSegment))
	if t.theirs.sleeping.Load() != 0 && t.theirs.sleeping.Swap(0) != 0 {
		ring(t.sock.fd)
	}
}

// source is a Trunk as the poller sees it.
type source Trunk

func (s *source) Poll() (hit bool) {
	t := (*Trunk)(s)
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
			} else if t.side == listener {
				t.answer(s)
			}
		}
	}
	return hit
}

func (s *source) Sleep() bool {
	t := (*Trunk)(s)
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
func (t *Trunk) run() {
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
func (t *Trunk) readNews() error {
	news := t.ours.news.Load()
	if t.side == dialer && news != 0 && !t.retired.Load() {
		t.Retire()
		t.notifyAll() // for the dials that are waiting
	}
	if t.arms.Load() < ringsPerDrain && (t.side == dialer || int(news) == len(*t.blocks.Load())) {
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
		case errors.Is(err, errNoDescriptor) && t.side == listener:
			t.refuseDials(errNoMemory)
		case err != nil || n == 0:
			return io.EOF
		case fd < 0:
		case t.side == dialer:
			unix.Close(fd)
			return fmt.Errorf("the listener sent a descriptor: %w", unix.EPROTO)
		default:
			if err := t.takeSegment(fd); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *Trunk) notifyAll() {
	for _, b := range *t.blocks.Load() {
		for i := range b {
			if l := b[i].link.Load(); l != nil {
				l.notify()
			}
		}
	}
}

// OnEnd arranges for f to be called once the trunk has ended.
func (t *Trunk) OnEnd(f func()) {
	t.mu.Lock()
	running := t.running
	t.onEnd = f
	t.mu.Unlock()
	if !running {
		go f()
	}
}

// Retired reports whether the trunk takes no more dials.
func (t *Trunk) Retired() bool { return t.retired.Load() }

// Retire makes the trunk take no more dials, and end with its last connection.
func (t *Trunk) Retire() {
	if t.side == listener {
		t.refuseDials(errClosed)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retired.Store(true)
	t.tidy()
}

func (t *Trunk) dropLink() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.links--
	t.tidy()
}

// tidy takes the next step toward freeing a trunk that has no links. The
// mappings and descriptors outlive the goroutine and every link.
func (t *Trunk) tidy() {
	switch {
	case t.links > 0 || t.freed:
	case !t.running:
		t.freed = true
		t.janitor.stop()
		blocks := *t.blocks.Load()
		for _, b := range blocks {
			b[0].seg.unmap()
		}
		if t.side == listener {
			quota.give(t.user, len(blocks)-1)
		}
		go t.closeSockets()
	case t.retired.Load():
		_ = unix.Shutdown(t.sock.fd, unix.SHUT_RDWR) // run sees that
	case t.side == dialer:
		t.janitor.emptyTicks = 0
		t.wakeJanitor()
	}
}

// closeSockets can block for as long as the peer likes: it closes the descriptors
// that lie unread in them too, and one may linger. So it runs by itself, and holds
// the trunk's last share of the quota.
func (t *Trunk) closeSockets() {
	t.sock.file.Close()
	t.bell.file.Close()
	if t.side == listener {
		quota.give(t.user, 1)
	}
}

// handshakeLimit bounds each end's wait for the other in a handshake, when
// nothing else does.
const handshakeLimit = 10 * time.Second
