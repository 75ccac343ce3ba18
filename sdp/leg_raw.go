package sdp

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// A raw reader may read the anchor at any time, so no byte may be its to take on both paths.
// It claims the link's bytes in a shared word before it gives them to its program. A writer
// that takes the rest back first sets revoked there.
const revoked = 1 << 63

// OpenClaims comes before a raw reader's Ready.
func (k *Leg) OpenClaims() {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	if tracker, ok := k.c.link.(link.ReadTracker); ok {
		ours, _ := tracker.Claims()
		ours.Store(k.c.count.BytesReceived)
	}
}

// Reading returns how many bytes the program has read, and whether more are known to wait.
func (k *Leg) Reading() (read uint64, unread bool) {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.c.count.BytesReceived, k.c.in.unread()
}

// Untaken counts the bytes that were written, and that a raw reader has not claimed.
func (k *Leg) Untaken() int {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.c.untaken()
}

func (c *Conn) untaken() int {
	left := c.count.BytesSent
	if tracker, ok := c.link.(link.ReadTracker); ok {
		_, theirs := tracker.Claims()
		left -= min(theirs.Load()&^revoked, left)
	}
	return int(min(left, maxFetched))
}

// AwaitTaken follows a Write, and reports whether the reader has claimed it all. It gives up
// within twice StallAfter, or if patient twice that of a remote link.
func (k *Leg) AwaitTaken(patient bool) bool {
	c, a := &k.c, &k.a
	c.mu.Lock()
	defer c.mu.Unlock()
	a.wantsRoom, a.wantsTaken, a.patient = true, true, patient
	for end := time.Now().Add(2 * a.stallAfter()); !c.ending.gone && c.interrupted(&c.writer) == nil; {
		tracker, ok := c.link.(link.ReadTracker)
		if !ok {
			break
		}
		if tracker.SeeReleases(); c.untaken() == 0 || time.Now().After(end) {
			break
		}
		c.wait(&c.writer, link.Room, true)
		c.receiveAll()
		c.sendDue()
	}
	a.wantsRoom, a.wantsTaken, a.patient = false, false, false
	return c.untaken() == 0
}
