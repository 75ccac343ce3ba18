package sdp

import (
	"errors"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// outbound is the sending direction.
type outbound struct {
	maxPayload int
	pending    pending
	needCredit bool // the blocked writer lacks credit, not room

	// open is the reserved buffer of a Data message that holds a credit and is
	// not yet sent. Its first used bytes are header and payload.
	open    []byte
	used    int
	filling bool // open is being filled without the lock

	gather gathering
}

// graceBytes is how much the first Write to a closed peer can take.
const graceBytes = 64 << 10

// errGrace stands for TCP's first write to a peer that has closed: it succeeds,
// and provokes the reset that fails the next one.
var errGrace = errors.New("sdp: write to a closed peer")

// Write is net.Conn's. It returns once the bytes hold credit at the peer.
func (c *Conn) Write(p []byte) (int, error) {
	raceRelease()
	c.mu.Lock()
	var start time.Time
	var timed bool
	if c.out.gather.possible {
		start, timed = c.beginWrite(len(p))
	}
	if c.writeShort(p) {
		if timed {
			c.endWrite(start)
		}
		c.mu.Unlock()
		return len(p), nil
	}
	if !c.wmu.TryLock() {
		c.mu.Unlock()
		c.wmu.Lock()
		c.mu.Lock()
	}
	n, err := c.write(p, len(p))
	if err != nil {
		n, err = c.writeFailed(n, len(p), err)
	} else if timed {
		c.endWrite(start)
	}
	c.mu.Unlock()
	c.wmu.Unlock()
	return n, err
}

// WriteBuffers writes the buffers as one Write, in as few messages as hold them.
func (c *Conn) WriteBuffers(bufs [][]byte) (int, error) {
	total := 0
	for _, p := range bufs {
		total += len(p)
	}
	raceRelease()
	c.wmu.Lock()
	defer c.wmu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if total == 0 {
		return 0, c.interrupted(&c.writer)
	}
	n := 0
	for _, p := range bufs {
		if len(p) == 0 {
			continue
		}
		k, err := c.write(p, total-n)
		if n += k; err != nil {
			return c.writeFailed(n, total, err)
		}
	}
	return n, nil
}

// Fill waits for room as Write does, and lends up to limit bytes of it to fill,
// which returns how many it wrote. fill must not wait on anything but a local
// disk, nor keep the slice. If the peer has closed, the error is EPIPE at once.
func (c *Conn) Fill(limit int, fill func([]byte) int) (int, error) {
	raceRelease()
	c.wmu.Lock()
	defer c.wmu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fill(limit, fill)
}

func (c *Conn) fill(limit int, fill func([]byte) int) (int, error) {
	b, err := c.awaitRoom(limit)
	if errors.Is(err, errGrace) {
		err = syscall.EPIPE
	}
	if err != nil {
		return 0, err
	}
	c.out.filling = true
	c.lend()
	n := fill(b[:min(len(b), limit)])
	c.reclaim()
	c.out.filling = false
	c.filled(n, 0)
	return n, nil
}

// write sends p, which starts the remaining bytes that the call has to send.
func (c *Conn) write(p []byte, remaining int) (n int, err error) {
	if len(p) == 0 {
		c.receiveAll()
		c.sendDue()
		if c.ending.grace {
			return 0, c.interrupted(&c.writer)
		}
		return 0, c.writeError()
	}
	if z := c.zc; z != nil && len(p) >= z.least && !z.out.busy {
		return c.writeDirect(p, remaining)
	}
	for n < len(p) {
		b, err := c.awaitRoom(remaining - n)
		if err != nil {
			return n, err
		}
		var k int
		if min(len(b), len(p)-n) < unlockedCopy {
			k = copy(b, p[n:])
		} else {
			c.out.filling = true
			c.lend()
			k = copy(b, p[n:])
			c.reclaim()
			c.out.filling = false
		}
		n += k
		c.filled(k, remaining-n)
	}
	return n, nil
}

// writeFailed ends a call that sent n of total bytes.
func (c *Conn) writeFailed(n, total int, err error) (int, error) {
	c.sendOpen(false)
	c.link.Flush()
	c.sendDue()
	if !errors.Is(err, errGrace) {
		return n, err
	}
	if n == 0 && total <= graceBytes {
		return total, nil
	}
	return n, syscall.EPIPE
}

// writeError returns why nothing can be written, or nil.
func (c *Conn) writeError() error {
	if err := c.interrupted(&c.writer); err != nil {
		return err
	}
	switch e := &c.ending; {
	case !e.gone && !e.writeShut:
		return nil
	case e.grace && !e.writeShut:
		e.grace = false
		return errGrace
	case e.err != nil && !e.reported:
		e.reported = true
		return e.err
	}
	return syscall.EPIPE
}

// awaitRoom blocks until it can return space in the open message, for a caller
// that has n bytes to send.
func (c *Conn) awaitRoom(n int) ([]byte, error) {
	o := &c.out
	for fresh, stalled := false, false; ; {
		if err := c.writeError(); err != nil {
			if stalled && errors.Is(err, errGrace) {
				err = syscall.EPIPE // the peer left with our bytes unread
			}
			return nil, err
		}
		if o.open != nil {
			return o.open[o.used:], nil
		}
		want := link.Message
		if o.needCredit = c.win.credits() < dataCredits; !o.needCredit {
			size := min(n, o.maxPayload)
			if o.gather.active {
				size = o.maxPayload
			}
			if b := c.link.Reserve(headerLen + size); b != nil {
				o.open, o.used = b, headerLen
				return b[headerLen:], nil
			}
			want |= link.Room
			c.nudgedAt = 0 // a Release that made too little room has ended the last Nudge
		}
		if fresh = !fresh; fresh {
			c.receiveAll()
			c.sendDue()
			continue
		}
		if !stalled {
			stalled = true
			c.count.CreditStalls++
		}
		c.link.Flush()
		if a := c.anchored; a != nil {
			a.wantsRoom = true
			c.wait(&c.writer, want, true)
			a.wantsRoom = false
		} else {
			c.wait(&c.writer, want, true)
		}
	}
}

// filled adds n bytes to the open message, with remaining more to come from the
// same call, and sends it unless it should wait for them or for later calls.
func (c *Conn) filled(n, remaining int) {
	o := &c.out
	o.used += n
	c.count.BytesSent += uint64(n)
	full := o.used == len(o.open)
	if full || remaining == 0 && !o.gather.active || o.used == headerLen {
		c.sendOpen(remaining > 0 || c.anchored != nil) // a Leg seals its last send
	}
	if remaining == 0 && o.gather.asked {
		c.link.Flush()
		c.startGathering()
	}
	if full && remaining > 0 && c.grow.allowed {
		c.wantLarger(remaining + n)
	}
	c.sendDue()
}

// sendOpen sends the open message, if there is one with payload.
func (c *Conn) sendOpen(more bool) {
	o := &c.out
	if o.open == nil || o.filling {
		return
	}
	// On shared memory, a Leg can take back even what it sent too late.
	if o.used > headerLen && (!c.ending.gone || c.anchored != nil) {
		c.commit(o.open, midData, o.used, more)
	}
	o.open = nil
}

// commit sends the first n bytes of the reserved buffer b as a message.
func (c *Conn) commit(b []byte, id mid, n int, more bool) {
	c.win.stamp(id, n, c.offer()).put(b)
	c.count.MessagesSent++
	c.link.Commit(n, more)
	if c.anchored != nil && id == midData && n > headerLen {
		c.noteSent()
	}
}
