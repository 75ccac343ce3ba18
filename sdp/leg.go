package sdp

import (
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/status"
)

// Leg is the engine on one link of an anchored stream. It carries runs of bytes and
// the notes that order them. It has none of TCP's habits and no slack: those are the
// anchor's. Reads must not overlap, nor Writes other than TryWrite.
type Leg struct {
	c Conn
	a anchoring // c.anchored
}

// ErrLeft ends a Read or Write of a Leg when the stream must decide where its bytes go on.
var ErrLeft = errors.New("sdp: the link does not carry the next bytes")

// anchoring is the state that a Conn has as a Leg.
type anchoring struct {
	// A message touches only these, which thus share a cache line.
	remote  link.Remote // nil on one host; it outlasts Conn.link
	between bool        // the last Write has ended, and the stream has no more of it to send
	looking bool        // the timer for unread bytes is set
	deaf    bool        // the link may not tell us of the next message, so that timer must look
	noting

	pace      time.Duration // a factor for every wait on the peer
	changed   atomic.Pointer[func()]
	announced bool // and nobody has looked since

	parting, parted bool // we are closing the link, and the peer knows
	diedUnread      bool

	keepsSent atomic.Bool // see KeepSent

	legWriting
	legReading
	fetching
}

// OpenLeg is Open for a link of an anchored stream.
func OpenLeg(l link.Link, ours, theirs Hello, cfg *config.Config) *Leg {
	k := new(Leg)
	a := &k.a
	a.pace, k.c.anchored = 1, a
	if a.remote, _ = l.(link.Remote); a.remote != nil {
		a.pace = time.Duration(a.remote.Slowness())
	}
	if trimmer, ok := l.(link.Trimmer); ok {
		trimmer.Anchor(k.c.mayTakeBack)
	}
	k.c.open(l, ours, theirs, cfg)
	return k
}

// OnChange has f run on a new goroutine whenever there is something new for News.
func (k *Leg) OnChange(f func()) {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	k.a.changed.Store(&f)
	k.a.announced = false
}

func (a *anchoring) announce() {
	if changed := a.changed.Load(); changed != nil && !a.announced {
		a.announced = true
		go (*changed)()
	}
}

// Remote reports whether the link leads to another host.
func (k *Leg) Remote() bool { return k.a.remote != nil }

// Pace is how many times longer than usual the peer may take to answer.
func (k *Leg) Pace() time.Duration { return k.a.pace }

// News is what has happened on a link, and its state after that.
type News struct {
	Notes []link.Note
	Lay   bool // bytes have been unread for the time that SetPatience gave

	Unread    int
	Confirmed bool // the peer's end has every Up, Down and Back

	Ended      bool
	Parted     bool  // one end closed it, and the other knows
	DiedUnread bool  // the peer died before it had read all of our bytes
	Err        error // why it ended otherwise
}

// News takes in all that has reached this host. It has whatever the peer had
// confirmed before the call.
func (k *Leg) News() News {
	c, a := &k.c, &k.a
	if a.remote != nil {
		a.remote.Poll()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	a.announced = true // the caller is about to hear of it
	c.receiveAll()
	c.armAndSend()
	n := News{
		Notes: a.notes, Lay: a.lay, Unread: c.unread(), Confirmed: c.notesConfirmed(),
		Ended: c.ending.gone, Parted: a.parted || c.ending.eof, DiedUnread: a.diedUnread, Err: c.ending.err,
	}
	a.notes, a.lay, a.announced = nil, false, false
	return n
}

// Ended reports whether no message will move again.
func (k *Leg) Ended() bool {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	c.anchored.announced = false
	return c.ending.gone
}

// Counters returns the link's counters, also after Close.
func (k *Leg) Counters() status.Counters { return k.c.Counters() }

// SetKeepAlive probes a remote peer after each idle period. Zero means never.
func (k *Leg) SetKeepAlive(idle time.Duration) { _ = k.c.SetKeepAlive(idle) }

// SetReadDeadline is net.Conn's.
func (k *Leg) SetReadDeadline(t time.Time) { _ = k.c.SetReadDeadline(t) }

// SetWriteDeadline is net.Conn's.
func (k *Leg) SetWriteDeadline(t time.Time) { _ = k.c.SetWriteDeadline(t) }

// legEnded is linkEnded for a Leg.
func (c *Conn) legEnded(err error) {
	e, a := &c.ending, c.anchored
	e.err, e.failed = err, a.remote != nil // which frees the adapter
	if w, ok := c.link.(link.ReadTracker); ok && !errors.Is(err, syscall.EPROTO) {
		mark, died := w.PeerMark()
		e.eof, a.diedUnread = !died, died && mark.Read < c.count.BytesSent
	}
	c.stop()
}

// stopLeg is the part of stop that only a Leg has.
func (c *Conn) stopLeg() {
	a := c.anchored
	a.queue, a.reply = nil, nil
	c.barWrites()
	a.announce()
}

// Cut ends the link with err. What the peer has had confirmed can still be read.
func (k *Leg) Cut(err error) {
	c := &k.c
	c.mu.Lock()
	if c.cut(err); c.anchored.remote != nil {
		c.mu.Unlock()
		return
	}
	c.ending.failed = true
	l := c.takeEndedLink()
	c.mu.Unlock()
	if l != nil {
		l.Close(link.Abandon)
	}
}

func (c *Conn) cut(err error) {
	switch r := c.anchored.remote; {
	case c.ending.gone:
	case r != nil:
		r.Fail(err) // the adapter acknowledges messages until it has stopped
	default:
		if c.receiveAll(); !c.ending.gone {
			c.ending.err = err
			c.stop()
		}
	}
}

var errParted = errors.New("sdp: the link was closed")

// Part is a Cut that first tells the peer that it is no failure.
func (k *Leg) Part() {
	c, a := &k.c, &k.a
	c.mu.Lock()
	if a.parting = true; a.remote == nil {
		a.parted = true
		c.mu.Unlock()
		k.Cut(errParted)
		return
	}
	defer c.mu.Unlock()
	if c.receiveAll(); !c.ending.gone {
		c.out.pending |= pendingDisConn
		c.armAndSend()
	}
}

// Close gives the link back, and drops its unread bytes.
func (k *Leg) Close() {
	k.Cut(errParted)
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	a.changed.Store(nil)
	c.ending.closed, c.ending.failed = true, true
	c.stop()
	c.stopTimers()
	for _, t := range [...]*time.Timer{a.stallTimer, a.lookTimer} {
		if t != nil {
			t.Stop()
		}
	}
	c.releaseEarly()
}
