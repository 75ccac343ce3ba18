package sdp

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// waiter is the one goroutine that may be blocked in a direction, and that
// direction's deadline.
type waiter struct {
	cond    sync.Cond
	parking parking   // cond's Locker
	want    link.Want // nonzero while blocked
	waiting bool      // inside wait, blocked or not
	asleep  bool      // blocked in the link's Sleep, not on cond
	spunAt  uint64    // activity() at the last spin

	barred bool // a Leg carries none of this direction for now

	expired  bool
	deadline time.Time
	timer    *time.Timer
}

func (w *waiter) init(mu *sync.Mutex) { w.parking.mu, w.cond.L = mu, &w.parking }

// parking lets a link's event be handed to a parked goroutine without Conn.mu. A
// Cond calls Unlock once its waiter can be signalled, so that is when to say so.
type parking struct {
	mu    *sync.Mutex
	state atomic.Uint32
}

// The states of a parking.
const (
	notParked = iota
	parked
	notified // the waiter owes the connection a takeEvents
)

func (p *parking) Lock() { p.mu.Lock() }

func (p *parking) Unlock() {
	p.state.Store(parked)
	p.mu.Unlock()
}

// activity changes with every message, and is never zero.
func (c *Conn) activity() uint64 { return 1 + c.count.MessagesSent + c.count.MessagesReceived }

// interrupted returns the error that comes before any look at the stream.
func (c *Conn) interrupted(w *waiter) error {
	if c.ending.closed {
		return net.ErrClosed
	}
	if w.barred {
		return ErrLeft
	}
	if w.expired {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// wait blocks until something may have changed. It spins once for each message
// that moves, unless the link wants to spin again.
func (c *Conn) wait(w *waiter, want link.Want, spin bool) {
	l := c.link
	w.waiting = true
	if spin && !c.spinning && (w.spunAt != c.activity() || spinsAgain(l)) && l.PrepareSpin(want) {
		w.spunAt = c.activity()
		c.spinning = true
		c.stoppedListening() // here, where no message waits for it
		c.lend()
		l.Spin()
		c.reclaim()
		c.spinning = false
		if c.zc != nil {
			// The link leaves one message to us. If that is an offer, the peer is
			// stuck behind it, even if our caller is about to give up.
			c.receiveAll()
			c.sendDue()
		}
	} else {
		c.block(w, want)
	}
	w.waiting = false
	if c.ending.gone {
		c.releaseEarly()
	}
}

func spinsAgain(l link.Link) bool {
	p, ok := l.(link.LongSpinner)
	return ok && p.SpinAgain()
}

func (c *Conn) block(w *waiter, want link.Want) {
	w.want = want
	if s := c.sleeper; s != nil && w == &c.reader && s.PrepareSleep(want) {
		w.asleep = true
		c.lent++
		c.armAndSend()
		c.mu.Unlock()
		s.Sleep()
		c.reclaim()
		c.count.Wakeups++
		w.want, w.asleep = 0, false
		c.stoppedListening()
		return
	}
	if a := c.anchored; a != nil && w == &c.reader {
		a.deaf = false // the arm that we are about to set stays up
	} else if a != nil && a.wantsRoom {
		c.watchStall()
	}
	c.armAndSend()
	for w.want != 0 {
		w.cond.Wait()
		if w.parking.state.Swap(notParked) == notified {
			c.takeEvents()
		}
	}
}

func (c *Conn) wake(w *waiter) {
	if w.want == 0 {
		if c.zc != nil {
			c.interruptRegistration(w)
		}
		return
	}
	w.want = 0
	if w.asleep {
		c.sleeper.Wake()
	} else {
		c.count.Wakeups++
		w.cond.Signal()
	}
}

// handler keeps Notify out of Conn's exported methods.
type handler struct{ c *Conn }

// Notify leaves the work to a blocked call if there is just one, so that a poller
// neither takes the connection's lock nor parses its messages.
func (h handler) Notify() {
	c := h.c
	w, other := &c.reader, &c.writer
	if other.parking.state.Load() == parked {
		w, other = other, w
	}
	if other.parking.state.Load() == notParked && w.parking.state.CompareAndSwap(parked, notified) {
		w.cond.Signal()
		return
	}
	c.mu.Lock()
	c.takeEvents()
	c.stoppedListening()
	c.mu.Unlock()
}

// takeEvents does all that an event on the link calls for.
func (c *Conn) takeEvents() {
	c.receiveAndWake()
	c.armAndSend()
	if c.anchored != nil {
		c.watchUnread()
	}
}

func (h handler) WhileIdle(f func()) {
	h.c.mu.Lock()
	defer h.c.mu.Unlock()
	if _, gone := h.c.link.(released); !gone && h.c.out.open == nil {
		f()
	}
}

// receiveAndWake takes in what the link has, for whoever is blocked.
func (c *Conn) receiveAndWake() {
	c.receiveAll()
	if c.zc != nil {
		c.wakeTransfers()
	}
	// A writer that finds no room nudges. Were it woken by the peer's Nudge, two
	// such writers would wake each other for ever.
	if c.writer.want&link.Room != 0 && !c.link.Arm(link.Room) {
		c.wake(&c.writer)
	}
}

// armAndSend leaves the connection fit to be left alone: what can be sent is sent,
// who can go on is woken, and for everything else a Notify or a tick will come.
func (c *Conn) armAndSend() {
	// A peer that sends control messages without pause must not keep us here.
	for range 4 {
		if c.ending.gone {
			c.releaseEarly()
			return
		}
		c.spillIfBlocked()
		want := c.sendControl()
		if want|c.writer.want != 0 && c.nudgedAt != c.activity() && (c.anchored == nil || !c.anchored.wantsTaken) {
			c.nudgedAt = c.activity()
			c.link.Nudge()
		}
		if want |= c.writer.want; c.anchored != nil {
			want |= c.tendLeg()
		}
		if !c.reader.asleep {
			want |= c.reader.want
		}
		if c.resetsOnData() && !c.ending.eof {
			want |= link.Message // data now would reset the connection
		}
		if want == 0 || c.link.Arm(want) {
			return
		}
		c.receiveAndWake()
	}
	c.tickSoon()
}

// tick is how long the application may stop reading before its unread bytes
// make way for the peer.
const tick = time.Millisecond

func (c *Conn) tickSoon() {
	if c.ticking {
		return
	}
	c.ticking = true
	c.in.readAtTick = c.count.BytesReceived
	if c.ticker == nil {
		c.ticker = time.AfterFunc(tick, c.onTick)
	} else {
		c.ticker.Reset(tick)
	}
}

func (c *Conn) onTick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ticking = false
	c.in.stalled = c.in.readAtTick == c.count.BytesReceived
	c.takeEvents()
}
