package sdp

import (
	"net"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
)

const (
	// maxMessage is our limit on a message, whatever the peer announces.
	maxMessage = headerLen + 256<<10

	// Copies of this size or more run without the lock, so that the two
	// directions do not wait for each other.
	unlockedCopy = 4 << 10
)

// Conn is one end of a stream. Its methods may be called from any goroutine,
// and fail with the bare errors that a socket gives: a syscall.Errno, io.EOF,
// net.ErrClosed or os.ErrDeadlineExceeded.
type Conn struct {
	rmu, wmu sync.Mutex

	mu       sync.Mutex
	link     link.Link    // released{} once it has been given back
	sleeper  link.Sleeper // the link, if it is one
	zc       *direct      // nil unless both ends do zero copy
	anchored *anchoring   // nil on a direct connection
	lent     int          // goroutines that use the link without mu
	win      window
	count    status.Counters

	reader, writer waiter
	spinning       bool
	nudgedAt       uint64 // activity() at the last Nudge
	ticker         *time.Timer
	ticking        bool

	in     inbound
	out    outbound
	grow   growth
	ending ending
}

// Open starts a stream on l, whose handshake exchanged ours and theirs. The
// Conn owns l from now on.
func Open(l link.Link, ours, theirs Hello, cfg *config.Config) *Conn {
	c := new(Conn)
	c.open(l, ours, theirs, cfg)
	return c
}

func (c *Conn) open(l link.Link, ours, theirs Hello, cfg *config.Config) {
	c.link, c.win = l, newWindow(ours.Buffers, theirs.Buffers)
	c.sleeper, _ = l.(link.Sleeper)
	if w, ok := l.(link.ReadTracker); ok {
		c.in.mark = w.ReadMark()
	}
	_, remote := l.(link.Remote)
	c.out.gather.possible = remote && c.anchored == nil
	c.reader.barred, c.writer.barred = c.anchored != nil, c.anchored != nil
	c.reader.init(&c.mu)
	c.writer.init(&c.mu)
	c.in.limit = defaultReadBuffer
	c.out.maxPayload = int(min(theirs.RecvSize, maxMessage)) - headerLen
	c.grow.allowed = ours.caps&theirs.caps&capGrow != 0
	c.zc = newDirect(l, ours.caps&theirs.caps, cfg)
	c.mu.Lock()
	defer c.mu.Unlock()
	l.Start(handler{c})
}

// Confirm sends the dialer's first message, which tells the listener that the
// dial was not abandoned.
func (c *Conn) Confirm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	if c.ending.gone {
		return c.ending.cause()
	}
	c.out.pending |= pendingUpdate
	c.armAndSend()
	return nil
}

// AwaitConfirm waits for the dialer's first message.
func (c *Conn) AwaitConfirm(deadline time.Time) error {
	c.rmu.Lock()
	defer c.rmu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setDeadline(&c.reader, deadline)
	defer c.setDeadline(&c.reader, time.Time{})
	c.in.confirming = true
	defer func() { c.in.confirming = false }()
	for {
		if err := c.interrupted(&c.reader); err != nil {
			return err
		}
		c.receiveAll()
		if c.in.confirmed {
			return nil
		}
		if c.ending.gone {
			return c.ending.cause()
		}
		c.wait(&c.reader, link.Message, false)
	}
}

// Counters returns the connection's counters, also after Close.
func (c *Conn) Counters() status.Counters {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.count
	n.MemoryHeld = int64(c.link.Memory() + c.in.spill.size)
	return n
}

// SetKeepAlive probes a remote peer after each idle period. Zero means never.
func (c *Conn) SetKeepAlive(idle time.Duration) error {
	return c.setOption(func() {
		if r, ok := c.link.(link.Remote); ok {
			r.SetKeepAlive(idle)
		}
	})
}

// SetNoDelay(false) gathers all small writes on links where that pays.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.setOption(func() {
		c.out.gather.asked = c.out.gather.possible && !noDelay
		if noDelay {
			c.stopGathering()
		}
	})
}

// SetLinger(0) makes Close reset the peer.
func (c *Conn) SetLinger(seconds int) error {
	return c.setOption(func() { c.ending.resetOnClose = seconds == 0 })
}

// SetReadBuffer limits the unread bytes that are kept outside link buffers.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.setOption(func() {
		c.in.limit = min(max(bytes, minReadBuffer), maxReadBuffer)
		c.armAndSend()
	})
}

func (c *Conn) setOption(set func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ending.closed {
		return net.ErrClosed
	}
	set()
	return nil
}

// lend drops the lock while the caller goes on using the link or its buffers.
func (c *Conn) lend() {
	c.lent++
	c.mu.Unlock()
}

// reclaim undoes lend.
func (c *Conn) reclaim() {
	c.mu.Lock()
	c.lent--
}
