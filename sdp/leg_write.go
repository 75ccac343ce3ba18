package sdp

import (
	"errors"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

const (
	// A Write leaves a full link whose reader has taken nothing for stallAfter. A
	// remote reader shows its progress only with each half of its credits.
	stallAfter       = time.Millisecond
	remoteStallAfter = 10 * time.Millisecond

	// A Write that is past its deadline waits confirmGrace for its last send. The link
	// is then cut, so that the anchor can take those bytes.
	confirmGrace = 10 * time.Millisecond
)

var errUnconfirmed = errors.New("a Write's deadline passed before the peer had its bytes")

// legWriting is the state of a Leg's Writes.
type legWriting struct {
	writing bool // one is under way

	receipts  []receipt // of the last messages with bytes, oldest first
	delivered uint64    // bytes that the peer's host is known to have
	uncertain []byte    // the rest of them, once the link has ended

	wantsRoom       bool
	wantsTaken      bool // it is in AwaitTaken, so the peer's engine can do nothing for it
	patient         bool
	stallTimer      *time.Timer
	stallWatched    bool
	progressAtStall uint64
}

// receipt says that a peer which has message seq has that many bytes.
type receipt struct {
	seq   uint32
	bytes uint64
}

// barWrites ends Writes until the next Up.
func (c *Conn) barWrites() {
	c.writer.barred, c.anchored.between = true, false
	c.wake(&c.writer)
}

// TryWrite sends all of p as one message on shared memory, or sends nothing. With
// left set, the stream must look at the link before its Write returns.
func (k *Leg) TryWrite(p []byte) (sent, left bool) {
	raceRelease()
	c := &k.c
	c.mu.Lock()
	if sent = c.anchored.between && c.writeShort(p); sent {
		left = c.recalledMeanwhile()
	}
	c.mu.Unlock()
	return sent, left
}

// recalledMeanwhile follows a commit. A peer that hands its socket on sends a recall
// and then takes its last look, so either it sees our bytes or we see that.
func (c *Conn) recalledMeanwhile() bool {
	if c.link.Pressure() != link.Relaxed {
		c.receiveAll()
		c.sendDue()
	}
	return c.writer.barred
}

// Write writes p and then the buffers in more, which only shared memory takes. When it
// returns, the bytes that it counts are with the peer, unless Stopped gives them back.
func (k *Leg) Write(p []byte, more [][]byte) (n int, err error) {
	total := len(p)
	for _, p := range more {
		total += len(p)
	}
	c := &k.c
	if err = c.beginLegWrite(); err == nil {
		n, err = c.write(p, total)
	}
	for ; err == nil && len(more) > 0; more = more[1:] {
		if len(more[0]) > 0 {
			var k int
			k, err = c.write(more[0], total-n)
			n += k
		}
	}
	if err != nil {
		c.sendOpen(false)
	}
	if n > 0 && c.anchored.remote != nil {
		c.confirm(p[:n])
	}
	return n, c.endLegWrite(err)
}

// Fill is Conn's, on shared memory.
func (k *Leg) Fill(limit int, fill func([]byte) int) (n int, err error) {
	c := &k.c
	if err = c.beginLegWrite(); err == nil {
		n, err = c.fill(limit, fill)
	}
	return n, c.endLegWrite(err)
}

// beginLegWrite takes the lock. No byte follows an Up that may yet be lost.
func (c *Conn) beginLegWrite() error {
	raceRelease()
	c.mu.Lock()
	a := c.anchored
	a.writing, a.between = true, false
	for a.awaiting && !a.remote.Reached(a.ticket) {
		if err := c.interrupted(&c.writer); err != nil {
			return err
		}
		c.awaitCompletion()
	}
	return nil
}

// endLegWrite drops the lock.
func (c *Conn) endLegWrite(err error) error {
	a := c.anchored
	if c.recalledMeanwhile() {
		err = ErrLeft
	}
	a.writing, a.between = false, err == nil && a.remote == nil
	c.mu.Unlock()
	return err
}

func (c *Conn) awaitCompletion() {
	c.out.needCredit = false
	c.wait(&c.writer, link.Room, true)
	c.receiveAll()
	c.sendDue()
}

// confirm waits until the peer's adapter has all that was sent, of which p is the end.
// If the link ends first, it keeps the bytes that may be lost.
func (c *Conn) confirm(p []byte) {
	a := c.anchored
	if !c.ending.gone {
		ticket := a.remote.Seal()
		var grace *time.Timer
		for !a.remote.Reached(ticket) && !c.ending.gone {
			if c.writer.expired && grace == nil {
				grace = time.AfterFunc(confirmGrace*a.pace, func() {
					c.mu.Lock()
					defer c.mu.Unlock()
					c.cut(errUnconfirmed)
				})
				defer grace.Stop()
			}
			c.awaitCompletion()
		}
		if a.remote.Reached(ticket) {
			a.delivered = c.count.BytesSent
			return
		}
	}
	c.countReceipts()
	a.uncertain = slices.Clone(p[len(p)-int(c.count.BytesSent-a.delivered):])
}

// noteSent records that the messages so far hold all the bytes that were written. It keeps one
// receipt more than the peer can hold messages, and at times twice as many.
func (c *Conn) noteSent() {
	if a := c.anchored; a.remote != nil && !c.ending.gone {
		if kept := c.win.peerFull + 1; len(a.receipts) >= 2*kept {
			c.countReceipts()
			a.receipts = slices.Delete(a.receipts, 0, kept)
		}
		a.receipts = append(a.receipts, receipt{c.win.sent, c.count.BytesSent})
	}
}

func (c *Conn) countReceipts() {
	a := c.anchored
	for _, r := range a.receipts {
		if int32(c.win.acked-r.seq) >= 0 {
			a.delivered = max(a.delivered, r.bytes)
		}
	}
}

// StopWrites ends the Write that is under way, and refuses later ones until the next Up.
func (k *Leg) StopWrites() {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	k.c.barWrites()
}

// Stopped reports whether no Write is under way. If so, it returns the link's last
// bytes that may be lost, once.
func (k *Leg) Stopped() (uncertain []byte, stopped bool) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.writing {
		return nil, false
	}
	uncertain, a.uncertain = a.uncertain, nil
	return uncertain, true
}

// Progress changes whenever the peer's program is seen to read, on either path.
func (k *Leg) Progress() uint64 {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.c.progress()
}

func (c *Conn) progress() uint64 {
	if w, ok := c.link.(link.ReadTracker); ok {
		mark, _ := w.PeerMark()
		return mark.Read + mark.Elsewhere + c.count.BytesSent
	}
	return uint64(c.win.limit) + c.count.BytesSent
}

// Backlog counts the link's bytes that the peer's program has not read. For a remote peer it is the
// most that they can be.
func (k *Leg) Backlog() int {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.c.backlog()
}

func (c *Conn) backlog() int {
	a := c.anchored
	var read uint64
	if w, ok := c.link.(link.ReadTracker); ok {
		mark, _ := w.PeerMark()
		read = mark.Read
	} else if last := len(a.receipts) - 1; last >= 0 {
		if released := last - c.win.mayBeHeld(a.receipts[last].seq); released >= 0 {
			read = a.receipts[released].bytes
		}
	}
	return int(min(c.count.BytesSent-read, maxFetched))
}

// StallAfter is how long a reader may take nothing before its writer stops waiting for it.
func (k *Leg) StallAfter() time.Duration { return k.a.stallAfter() }

func (a *anchoring) stallAfter() time.Duration {
	if a.remote != nil || a.patient {
		return remoteStallAfter * a.pace
	}
	return stallAfter
}

// watchStall is for a Write that is about to sleep on a full link.
func (c *Conn) watchStall() {
	a := c.anchored
	if a.stallWatched {
		return
	}
	a.stallWatched = true
	a.progressAtStall = c.stallProgress()
	if a.stallTimer == nil {
		a.stallTimer = time.AfterFunc(a.stallAfter(), c.onStallTimer)
	} else {
		a.stallTimer.Reset(a.stallAfter())
	}
}

// stallProgress changes while a Write may go on waiting.
func (c *Conn) stallProgress() uint64 {
	if c.anchored.wantsTaken {
		return c.count.BytesSent
	}
	return c.progress()
}

func (c *Conn) onStallTimer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	a := c.anchored
	a.stallWatched = false
	c.receiveAndWake()
	switch {
	case !a.wantsRoom || c.writer.want == 0:
	case c.stallProgress() == a.progressAtStall:
		c.barWrites()
	default:
		c.watchStall()
	}
	c.armAndSend()
}
