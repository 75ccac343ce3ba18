package sdp

import (
	"errors"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// sink is the receiving side of zero copy. The bytes of an open offer come after
// all that are spilled or held, and nothing comes after them.
type sink struct {
	transfer
	pipelined bool // the peer sends by RDMA write

	open      bool
	total     int       // the offer's bytes after the inline ones
	rest      link.Span // those that are not taken yet
	cancelled bool      // by the peer, while a Read was using it

	pulled int // for the RdmaRdCompl that is due

	window link.Span // our SinkAvail, until it is answered
	landed int       // what the answer was

	// An offer that no Read takes by declineAt is declined.
	declineAt time.Time
	timer     *time.Timer
	ignored   bool   // that has happened
	ignoredAt uint64 // and BytesReceived then
}

// How long an offer waits for a Read. The writer gets no slack meanwhile.
const (
	autoPatience   = 2 * tick
	forcedPatience = 10 * tick
)

// errOffered is how awaitData says that the next bytes are an offer's.
var errOffered = errors.New("sdp: the next bytes are in the peer's memory")

// take moves bytes of the offer into p, or else declines it.
func (c *Conn) take(p []byte) (n int) {
	z, in, w := c.zc, &c.zc.in, &c.reader
	p = p[:min(len(p), in.rest.Len, z.most)]
	if !z.worthTaking(p) {
		c.decline()
		return 0
	}
	use, move := link.Pull, c.pullOffer
	if in.pipelined {
		use, move = link.LetWrite, c.awaitPush
	}
	if c.beginTransfer(w, p, use) {
		n = move(len(p))
	} else if !c.stopping(w) {
		in.cancelled = true // the memory cannot be registered
	}
	c.count.BytesReceived += uint64(n)
	c.count.BytesNotCopied += uint64(n)
	c.in.stalled = false
	c.endTransfer(w)

	// By now this may be the peer's next offer.
	if in.open && in.cancelled {
		c.decline()
		c.sendDue()
	} else if in.open {
		c.awaitReader()
	}
	return n
}

// pullOffer reads up to size bytes of the offer into the region.
func (c *Conn) pullOffer(size int) (n int) {
	in, w := &c.zc.in, &c.reader
	for n < size && !in.cancelled && !c.stopping(w) {
		part := in.rest
		part.Len = size - n
		k := in.region.Move(n, part)
		if k == 0 {
			c.awaitTransfer(w, link.Room)
		} else if c.awaitRequests(w) {
			n, in.rest = n+k, in.rest.After(k)
		}
	}
	if n > 0 {
		in.pulled += n
		in.open = in.rest.Len > 0
		c.owe(dueRdmaRdCompl)
		c.sendDue()
	}
	return n
}

// awaitPush opens the region to the peer, and returns how much that wrote.
func (c *Conn) awaitPush(int) int {
	z, in, w := c.zc, &c.zc.in, &c.reader
	span, ok := c.expose(w)
	if !ok || in.cancelled {
		return 0
	}
	in.window, in.landed = span, 0
	c.owe(dueSinkAvail)
	c.sendDue()
	for recalled := false; in.window.Len > 0 && !c.ending.gone; {
		switch {
		case recalled || !c.stopping(w):
			c.awaitTransfer(w, link.Message)
		case z.due&dueSinkAvail != 0:
			c.closeWindow() // the peer has not heard of it
		default:
			recalled = true
			c.owe(dueSinkAvailCancel)
		}
	}
	c.closeWindow()
	return in.landed
}

func (c *Conn) closeWindow() {
	c.zc.in.window = link.Span{}
	c.zc.due &^= dueSinkAvail | dueSinkAvailCancel
}

// decline has the peer send the rest of its offer as Data.
func (c *Conn) decline() {
	c.zc.in.open = false
	c.owe(dueSendSm)
}

// awaitReader declines the offer unless a Read takes it soon.
func (c *Conn) awaitReader() {
	in, patience := &c.zc.in, autoPatience
	if c.zc.forced {
		patience = forcedPatience
	}
	if in.declineAt = time.Now().Add(patience); in.timer == nil {
		in.timer = time.AfterFunc(patience, c.onOfferIgnored)
	} else {
		in.timer.Reset(patience)
	}
}

func (c *Conn) onOfferIgnored() {
	c.mu.Lock()
	defer c.mu.Unlock()
	in := &c.zc.in
	if !in.open || in.active || c.ending.closed || c.ending.gone || time.Now().Before(in.declineAt) {
		return
	}
	if c.reader.waiting || !c.rmu.TryLock() {
		c.awaitReader() // there is a Read, which has only not had its turn
		return
	}
	c.rmu.Unlock()
	in.ignored, in.ignoredAt = true, c.count.BytesReceived
	c.decline()
	c.armAndSend()
}

func (c *Conn) receiveSrcAvail(span link.Span, inline []byte) error {
	z, in, e := c.zc, &c.zc.in, &c.ending
	switch {
	case in.open || e.eof || z.due&(dueRdmaRdCompl|dueSendSm) != 0, !in.pipelined && z.agreed&capRead == 0:
		return unexpected("SrcAvail")
	case in.pipelined != (len(inline) == 0), len(inline) >= span.Len:
		return violation("SrcAvail's inline length", len(inline), span.Len)
	case c.resetsOnData():
		return syscall.ECONNRESET
	}
	in.rest = span.After(len(inline))
	in.open, in.total, in.cancelled = true, in.rest.Len, false
	if in.ignored && in.ignoredAt == c.count.BytesReceived && c.in.unread() {
		c.decline() // nothing has been read since the last one was
	} else {
		c.awaitReader()
	}
	return nil
}

// receiveSrcAvailCancel gives no answer if another has crossed the cancel.
func (c *Conn) receiveSrcAvailCancel() {
	switch in := &c.zc.in; {
	case in.open && in.active:
		in.cancelled = true
		c.closeWindow()
		if in.interrupt != nil {
			in.interrupt() // the peer's time limit must not run out on our registration
		}
	case in.open:
		c.decline()
	}
}

// receiveSinkAnswer takes RdmaWrCompl, or with n = 0 SinkCancelAck.
func (c *Conn) receiveSinkAnswer(n uint32) error {
	in := &c.zc.in
	if in.window.Len == 0 || c.zc.due&dueSinkAvail != 0 {
		return unexpected("RdmaWrCompl or SinkCancelAck")
	}
	if n > uint32(in.window.Len) {
		return violation("RdmaWrCompl's count", n, uint32(in.window.Len))
	}
	in.landed, in.rest = int(n), in.rest.After(int(n))
	in.open = in.rest.Len > 0
	c.closeWindow()
	return nil
}

func (c *Conn) receiveModeChange(mode byte) error {
	z := c.zc
	switch {
	case z.in.open:
		return unexpected("ModeChange")
	case mode == modePipelined && z.agreed&capWrite != 0, mode == modeCombined:
		z.in.pipelined = mode == modePipelined
		return nil
	}
	return violation("ModeChange's mode", mode, modePipelined)
}
