package sdp

import (
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/sdpnet/sdpnet/internal/link"
)

// These messages exist only on the link of an anchored stream.
const (
	midNote   mid = 0x20
	midFetch  mid = 0x21
	midReturn mid = 0x22

	// After the BSDH: the kind, 7 reserved bytes, the offset and the data.
	noteLen = 48

	// maxNotes is more notes than an honest peer sends before it has an answer.
	maxNotes = 16
)

// A reservation is a set of credits, each of which is kept back for one note. So
// the note that ends something can always be sent, though the link is full.
type reservation uint8

const (
	forRecall reservation = 1 << iota
	forDown
	forBack
)

func (r reservation) count() int { return bits.OnesCount8(uint8(r)) }

// after returns what is kept back once a note of that kind has been sent.
func (r reservation) after(kind uint8) reservation {
	switch kind {
	case link.NoteReady:
		return r | forRecall
	case link.NoteRecall:
		return r &^ forRecall
	case link.NoteUp:
		return r | forDown | forBack
	case link.NoteDown:
		return r &^ forDown
	case link.NoteBack:
		return r &^ forBack
	}
	return r
}

// noting is the state of a Leg's notes.
type noting struct {
	ours, theirs reservation

	// The peer's adapter has the notes that matter once the link has reached ticket.
	awaiting          bool
	wantsConfirmation bool // the stream has been told that it has not
	ticket            link.Ticket

	notes []link.Note // that have come
	queue []link.Note // that wait for room or credit
}

// peerInRun reports whether the peer has sent Up, and not yet Down.
func (a *anchoring) peerInRun() bool { return a.theirs&forDown != 0 }

// SendNote sends n ahead of whatever is written later. It reports false if there is
// no credit or room for it just now, or the link has ended. Up lets Writes begin.
func (k *Leg) SendNote(n link.Note) bool {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	defer c.armAndSend()
	if c.ending.gone || c.ending.eof || c.out.filling || len(a.queue) > 0 {
		return false
	}
	// A recall that the stream has yet to see has withdrawn the invitation.
	up := n.Kind == link.NoteUp
	if up && slices.ContainsFunc(a.notes, func(n link.Note) bool { return n.Kind == link.NoteRecall }) || c.sendNote(n) != 0 {
		return false
	}
	c.writer.barred = c.writer.barred && !up
	return true
}

// PostNote is SendNote for a note that must go. It waits in the Leg if need be.
func (k *Leg) PostNote(n link.Note) {
	c := &k.c
	c.mu.Lock()
	defer c.mu.Unlock()
	switch a := c.anchored; {
	case c.ending.gone:
	case len(a.queue) == maxNotes:
		c.fail(violation("count of answers that it gives no credit for", maxNotes+1, maxNotes))
	default:
		if n.Kind == link.NoteYield {
			c.forgoFetch()
		}
		a.queue = append(a.queue, n)
		c.out.pending |= pendingNotes
	}
	c.armAndSend()
}

// NextNote takes in what has arrived, and returns the oldest note.
func (k *Leg) NextNote() (n link.Note, ok bool) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receiveAll()
	c.armAndSend()
	if ok = len(a.notes) > 0; ok {
		n, a.notes = a.notes[0], a.notes[1:]
	}
	a.announced = false
	return n, ok
}

// sendNote returns what the note is waiting for, unless it has sent it.
func (c *Conn) sendNote(n link.Note) link.Want {
	a := c.anchored
	c.sendOpen(false)
	after, need := a.ours.after(n.Kind), controlCredits
	if n.Kind == link.NoteUp {
		need = 1 + dataCredits
	}
	if more := after.count() - c.win.kept; more >= 0 && c.win.credits()-more < need {
		return link.Message
	}
	b := c.link.Reserve(headerLen + noteLen)
	if b == nil {
		return link.Room
	}
	body := b[headerLen:]
	binary.BigEndian.PutUint64(body, uint64(n.Kind)<<56)
	binary.BigEndian.PutUint64(body[8:], n.Offset)
	copy(body[16:], n.Data[:])
	confirm := a.remote != nil && ordersBytes(n)
	c.commit(b, midNote, len(b), confirm)
	a.ours, c.win.kept = after, after.count()
	a.mayReturn = a.mayReturn || n.Kind == link.NoteRecall
	if confirm {
		c.seal()
	}
	c.link.Nudge() // the peer's program may be waiting on the anchor, or not at all
	return 0
}

// ordersBytes reports whether the peer must have n before it has any later byte.
func ordersBytes(n link.Note) bool {
	return n.Kind == link.NoteUp || n.Kind == link.NoteDown || n.Kind == link.NoteBack
}

// sendQueued lets a note that has a reservation pass one that lacks credit.
func (c *Conn) sendQueued() (want link.Want) {
	a := c.anchored
	a.queue = slices.DeleteFunc(a.queue, func(n link.Note) bool {
		if want&link.Room != 0 {
			return false
		}
		lacks := c.sendNote(n)
		want |= lacks
		return lacks == 0
	})
	if len(a.queue) == 0 {
		c.out.pending &^= pendingNotes
	}
	if a.wantsConfirmation && c.notesConfirmed() {
		a.announce()
	}
	return want
}

func (c *Conn) seal() { c.anchored.ticket, c.anchored.awaiting = c.anchored.remote.Seal(), true }

func (c *Conn) notesConfirmed() bool {
	a := c.anchored
	confirmed := !a.awaiting && !slices.ContainsFunc(a.queue, ordersBytes)
	a.wantsConfirmation = !confirmed
	return confirmed
}

// tendLeg is the part of armAndSend that only a Leg has. It returns what to wait for.
func (c *Conn) tendLeg() link.Want {
	a := c.anchored
	if !a.awaiting {
		return 0
	}
	if !a.remote.Reached(a.ticket) {
		return link.Room
	}
	if a.awaiting = false; a.parting && c.out.pending&pendingDisConn == 0 {
		a.parted = true
		c.cut(errParted)
	} else if a.wantsConfirmation {
		a.announce()
	}
	return 0
}

// receiveAnchored takes a control message that only an anchored stream has.
func (c *Conn) receiveAnchored(id mid, body []byte) error {
	a := c.anchored
	switch {
	case id == midFetch:
		return c.receiveFetch()
	case id == midReturn:
		return c.receiveReturn(body)
	case len(body) != noteLen:
		return violation("length of a note", len(body), noteLen)
	case len(a.notes) == maxNotes:
		return violation("count of notes", maxNotes+1, maxNotes)
	}
	n := link.Note{Kind: body[0], Offset: binary.BigEndian.Uint64(body[8:]), Data: [32]byte(body[16:])}
	a.notes, a.theirs = append(a.notes, n), a.theirs.after(n.Kind)
	c.win.peerKept = a.theirs.count()
	switch n.Kind {
	case link.NoteRecall:
		c.barWrites()
	case link.NoteUp:
		a.deaf = true
		c.watchUnread()
	case link.NoteDown:
		a.mayReturn = a.mayReturn || n.Data[0] != 0
		c.wake(&c.reader)
	case link.NoteBack, link.NoteYield:
		a.reply = nil
		c.out.pending &^= pendingReturn
	}
	a.announce()
	return nil
}
