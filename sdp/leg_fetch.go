package sdp

import (
	"slices"

	"github.com/sdpnet/sdpnet/internal/link"
)

// maxFetched is more than the buffers of any link hold.
const maxFetched = 16 << 20

// fetching brings the bytes that the peer has not read back to their writer. On shared
// memory they are still in the writer's ring. A remote reader answers Fetch with a copy,
// in Return messages whose first byte is 1 if another follows.
type fetching struct {
	asked, complete bool
	forgone         bool // we have answered the recall without those bytes
	fetched         []byte

	mayReturn bool // our recall, or a Down that counts as one, allows the peer one Fetch
	reply     []byte
}

// Fetch asks for the link's last bytes, which the peer has not read. No Write may be
// under way.
func (k *Leg) Fetch(raw bool) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	a.fetched, a.complete, a.forgone = nil, a.remote == nil, false
	if w, ok := c.link.(link.ReadTracker); ok {
		a.fetched = c.takeBack(w, raw)
	} else if a.remote != nil && !c.ending.gone {
		a.asked = true
		c.out.pending |= pendingFetch
		c.armAndSend()
	}
}

// Fetched returns them, once they are all here.
func (k *Leg) Fetched() (bytes []byte, complete bool) {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	if !a.complete {
		return nil, false
	}
	bytes, a.fetched = a.fetched, nil
	return bytes, true
}

// forgoFetch comes before a Yield, which no Fetch may follow.
func (c *Conn) forgoFetch() {
	c.anchored.fetched, c.anchored.forgone = nil, true
	c.out.pending &^= pendingFetch
}

// KeepSent says whether a raw reader's bytes may yet be taken back. Its mark cannot show
// that, as it also counts those that it has dropped unclaimed.
func (k *Leg) KeepSent(keep bool) { k.a.keepsSent.Store(keep) }

// mayTakeBack reports whether takeBack may still need the ring.
func (c *Conn) mayTakeBack() bool {
	return c.backlog() > 0 || c.anchored.keepsSent.Load() && c.untaken() > 0
}

// takeBack reads our own ring backwards. The peer can have garbled it, which harms only
// its own stream.
func (c *Conn) takeBack(w link.ReadTracker, raw bool) []byte {
	mark, _ := w.PeerMark()
	if raw {
		_, theirs := w.Claims()
		mark.Read = theirs.Or(revoked) &^ revoked
	}
	left := int(min(c.count.BytesSent-min(mark.Read, c.count.BytesSent), maxFetched))
	var parts [][]byte
	for age := 0; left > 0; age++ {
		m := w.Sent(age)
		if len(m) < headerLen {
			break
		}
		if parseHeader(m).mid == midData {
			part := m[max(headerLen, len(m)-left):]
			parts, left = append(parts, part), left-len(part)
		}
	}
	slices.Reverse(parts)
	return slices.Concat(parts...)
}

func (c *Conn) receiveFetch() error {
	a := c.anchored
	if !a.mayReturn || a.remote == nil {
		return unexpected("Fetch")
	}
	a.mayReturn, a.reply = false, make([]byte, c.unread())
	c.copyUnread(a.reply)
	c.out.pending |= pendingReturn
	return nil
}

// sendReturn sends the reply to a Fetch, or returns what the rest is waiting for.
func (c *Conn) sendReturn() link.Want {
	for a := c.anchored; c.out.pending&pendingReturn != 0; {
		if c.win.credits() < controlCredits {
			return link.Message
		}
		b := c.link.Reserve(headerLen + min(1+len(a.reply), c.out.maxPayload))
		if b == nil {
			return link.Room
		}
		b[headerLen] = 1
		if a.reply = a.reply[copy(b[headerLen+1:], a.reply):]; len(a.reply) == 0 {
			b[headerLen], a.reply = 0, nil
			c.out.pending &^= pendingReturn
		}
		c.commit(b, midReturn, len(b), false)
	}
	return 0
}

func (c *Conn) receiveReturn(body []byte) error {
	a := c.anchored
	if !a.asked || len(body) == 0 {
		return unexpected("Return")
	}
	if a.forgone {
		a.asked = body[0] != 0
		return nil
	}
	limit := min(c.count.BytesSent, maxFetched)
	if n := uint64(len(a.fetched) + len(body) - 1); n > limit {
		return violation("count of returned bytes", n, limit)
	}
	if a.fetched = append(a.fetched, body[1:]...); body[0] == 0 {
		a.asked, a.complete = false, true
		a.announce()
	}
	return nil
}
