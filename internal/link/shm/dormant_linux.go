package shm

import (
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// dormantAfter is how long a link must be silent to give back the one page that
// the janitor leaves it. It outlasts the usual heartbeats, which would otherwise
// each cost both ends a page fault.
const dormantAfter = 30 * time.Second

// dormancy looks for such links, for as long as any link has sent since it last did.
type dormancy struct {
	due   atomic.Bool
	timer *time.Timer // under trunk.mu
}

// activate sees to it that the page of a first message is given back in the end. An anchored
// link needs dormancy too, as the peer's look for a next message brings that page back.
func (l *Link) activate() {
	l.active, l.awake = true, true
	l.trunk.expectDormancy()
	if l.anchored() {
		l.touched()
	}
}

func (t *trunk) expectDormancy() {
	d := &t.dormancy
	if d.due.Load() || d.due.Swap(true) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.freed:
	case d.timer == nil:
		d.timer = time.AfterFunc(dormantAfter, t.trimDormant)
	default:
		d.timer.Reset(dormantAfter)
	}
}

func (d *dormancy) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

func (t *trunk) trimDormant() {
	t.dormancy.due.Store(false)
	for _, b := range *t.blocks.Load() {
		for i := range b.slots {
			if l := b.slots[i].link.Load(); l != nil {
				if h, ok := l.handler.Load().(link.Locker); ok {
					h.WhileIdle(l.trimIfDormant)
				}
			}
		}
	}
}

func (l *Link) trimIfDormant() {
	switch {
	case l.sentAtDormancy != l.sent:
		l.sentAtDormancy = l.sent
		l.trunk.expectDormancy()
	case l.awake:
		if l.active, l.awake = false, false; l.peerReleased.Load() == l.sent && !l.keepsSent() {
			punch(bytesOf(l.out))
		}
	}
}
