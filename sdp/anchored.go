package sdp

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
)

// These messages exist only on the link of an anchored stream.
const (
	midNote       mid = 0x20
	midAckRequest mid = 0x21
	midAck        mid = 0x22

	// After the BSDH: the kind, 7 reserved bytes, the offset and the data.
	noteLen = 48

	// maxNotes is more notes than an honest peer sends on one link.
	maxNotes = 16

	// maxAcksAwaited covers the Acks that may be on their way for earlier requests,
	// and keeps a peer from starting goroutines without end.
	maxAcksAwaited = 32
)

// anchoring is the state that a connection has when it carries part of an
// anchored stream. A link that ends is then no verdict on the stream, so the
// engine leaves TCP's habits at the end to the anchor.
type anchoring struct {
	changed atomic.Pointer[func()] // runs on a goroutine of its own after a note, an Ack or the link's end

	writesElsewhere bool // our direction has ended here, but goes on on the anchor

	notes      []link.Note
	notesTaken int

	// A link to another host can lose what is in flight, so there the engine tells
	// how much the peer has.
	remote      bool
	unacked     []receipt // oldest first
	ackedBytes  uint64
	disConnSent bool
	acksAwaited int // Acks that the stream is still to be told of
}

// receipt says that a peer which has message seq has that many bytes.
type receipt struct {
	seq   uint32
	bytes uint64
}

// announce tells the stream to look at the link.
func (a *anchoring) announce() {
	if a == nil {
		return
	}
	if changed := a.changed.Load(); changed != nil {
		go (*changed)()
	}
}

// noteSent records that the messages so far hold all the bytes that were written.
func (c *Conn) noteSent(id mid) {
	a := c.anchored
	if !a.remote || c.ending.gone {
		return
	}
	a.disConnSent = a.disConnSent || id == midDisConn
	if id != midData {
		return
	}
	counted := c.ackedBytes()
	if last := len(a.unacked) - 1; last >= 0 {
		counted = a.unacked[last].bytes
	}
	if c.count.BytesSent > counted {
		a.unacked = append(a.unacked, receipt{c.win.sent, c.count.BytesSent})
	}
}

func (c *Conn) ackedBytes() uint64 {
	a, n := c.anchored, 0
	for ; n < len(a.unacked) && int32(c.win.acked-a.unacked[n].seq) >= 0; n++ {
		a.ackedBytes = a.unacked[n].bytes
	}
	a.unacked = slices.Delete(a.unacked, 0, n)
	return a.ackedBytes
}

// afterTransfer ends a zero-copy transfer of an anchored stream. The stream copies
// what is not acknowledged when Write returns, so it pays to wait for that.
func (c *Conn) afterTransfer() {
	c.noteSent(midData)
	if c.ackedBytes() != c.count.BytesSent && !c.ending.gone {
		c.out.pending |= pendingAckRequest
		c.sendDue()
	}
	for c.ackedBytes() != c.count.BytesSent && !c.stopping(&c.writer) {
		c.out.needCredit = false
		c.wait(&c.writer, link.Message, c.out.pending == 0)
		c.receiveAll()
		c.sendDue()
	}
}

// receiveAnchored takes a control message that only an anchored stream has.
func (c *Conn) receiveAnchored(id mid, body []byte) error {
	a := c.anchored
	switch {
	case id == midNote && len(body) != noteLen:
		return violation("length of a note", len(body), noteLen)
	case id == midNote:
		if a.notesTaken++; a.notesTaken > maxNotes {
			return violation("count of notes", a.notesTaken, maxNotes)
		}
		a.notes = append(a.notes, link.Note{Kind: body[0], Offset: binary.BigEndian.Uint64(body[8:]), Data: [32]byte(body[16:])})
		a.announce()
	case id == midAckRequest:
		c.out.pending |= pendingAck
	default:
		c.wake(&c.writer)
		if a.acksAwaited > 0 {
			a.acksAwaited--
			a.announce()
		}
	}
	return nil
}

// sendAcks sends a pending Ack or AckRequest, or returns what that is waiting for.
func (c *Conn) sendAcks() (want link.Want) {
	o := &c.out
	if o.pending&pendingAck != 0 {
		want |= c.sendPending(pendingAck, midAck, controlCredits, nil)
	}
	if o.pending&(pendingAckRequest|pendingDisConn|pendingDirect) == pendingAckRequest {
		want |= c.sendPending(pendingAckRequest, midAckRequest, controlCredits, nil)
	}
	return want
}

// Leg is the engine on one link of an anchored stream. It is a link.Carrier.
type Leg struct{ c *Conn }

// OpenLeg is Open for a link of an anchored stream.
func OpenLeg(l link.Link, ours, theirs Hello, cfg *config.Config) *Leg {
	_, remote := l.(link.Remote)
	return &Leg{open(l, ours, theirs, cfg, &anchoring{remote: remote})}
}

// OnChange has f run on a new goroutine after each later note, and at the link's end.
func (k *Leg) OnChange(f func()) { k.c.anchored.changed.Store(&f) }

// Conn reads and writes the link's bytes.
func (k *Leg) Conn() *Conn { return k.c }

// Remote reports whether the link leads to another host.
func (k *Leg) Remote() bool { return k.c.anchored.remote }

// Ended reports whether no message will move again.
func (k *Leg) Ended() bool { return k.State().Gone }

// SetKeepAlive probes a remote peer after each idle period. Zero means never.
func (k *Leg) SetKeepAlive(idle time.Duration) { _ = k.c.SetKeepAlive(idle) }

// Close gives the link back.
func (k *Leg) Close() { _ = k.c.Close() }

func (k *Leg) TryWrite(p []byte) bool {
	raceRelease()
	c := k.c
	var start time.Time
	var timed bool
	c.mu.Lock()
	if c.out.gather.possible && c.canWriteShort(p) {
		start, timed = c.beginWrite(len(p))
	}
	sent := c.writeShort(p)
	if sent && timed {
		c.endWrite(start)
	}
	c.mu.Unlock()
	return sent
}

func (k *Leg) SendNote(n link.Note) bool {
	c := k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	defer c.armAndSend()
	if c.ending.gone || c.out.filling || c.win.credits() < controlCredits {
		return false
	}
	c.sendOpen(false)
	b := c.link.Reserve(headerLen + noteLen)
	if b == nil {
		return false
	}
	body := b[headerLen:]
	binary.BigEndian.PutUint64(body, uint64(n.Kind)<<56)
	binary.BigEndian.PutUint64(body[8:], n.Offset)
	copy(body[16:], n.Data[:])
	c.commit(b, midNote, len(b), false)
	c.link.Nudge() // the peer's program may be waiting on the anchor, or not at all
	return true
}

func (k *Leg) NextNote() (n link.Note, ok bool) {
	c, a := k.c, k.c.anchored
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	if ok = len(a.notes) > 0; ok {
		n, a.notes = a.notes[0], a.notes[1:]
	}
	return n, ok
}

func (k *Leg) State() link.CarrierState {
	c := k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	e := &c.ending
	return link.CarrierState{
		Unread:  c.in.unread() || !e.gone && c.zc.offered(),
		EOF:     e.eof,
		Settled: c.ackedBytes() == c.count.BytesSent && (!e.writeShut || c.anchored.disConnSent && !c.win.finUnacked),
		Gone:    e.gone,
		Err:     e.err,
	}
}

func (k *Leg) Acked() uint64 {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.c.ackedBytes()
}

func (k *Leg) AskForAck() {
	c := k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ending.gone {
		c.anchored.acksAwaited = maxAcksAwaited
		c.out.pending |= pendingAckRequest
		c.armAndSend()
	}
}

func (k *Leg) EndWrites(goOn bool) {
	k.c.mu.Lock()
	k.c.anchored.writesElsewhere = goOn
	k.c.mu.Unlock()
	_ = k.c.CloseWrite() // fails only if the link has ended
}

func (k *Leg) Cut(err error) {
	c := k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, given := c.link.(released); given {
		return
	}
	if c.receiveAll(); !c.ending.gone {
		c.ending.err = err
		c.stop()
	}
	c.ending.failed = true
	c.releaseEarly()
}
