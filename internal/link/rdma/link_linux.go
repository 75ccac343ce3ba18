package rdma

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Link is a link.Link, link.Grower and link.Remote on one queue pair.
type Link struct {
	ep     *rdmacm.Endpoint
	work   *workspace
	cq     *completionQueue
	qp     verbs.QP
	qpNum  uint32
	pinned queueMemory

	lossTimeout time.Duration // how long the device resends a request

	handler  atomic.Pointer[link.Handler]
	armed    atomic.Uint32 // the events for which a Notify is owed
	spinning atomic.Bool   // a spinner will see what arrives

	spinner  poller.RemoteSpinner
	spinWant link.Want
	spinLook func() bool // look, bound once so that Spin allocates nothing

	// mu guards tx and the posting of requests, which timers do too.
	mu    sync.Mutex
	tx    sender
	rx    receiver
	count Counters

	direct directState
	ending
}

var (
	_ link.Link   = (*Link)(nil)
	_ link.Grower = (*Link)(nil)
	_ link.Remote = (*Link)(nil)
)

// event is a set of things that have happened to a link.
type event uint32

const (
	gotMessage = event(link.Message)
	gotRoom    = event(link.Room)
	gotOp      = gotRoom << 1
)

// Start implements link.Link.
func (l *Link) Start(h link.Handler) {
	l.handler.Store(&h)
	if l.rx.unreleased() > 0 || l.ended.Load() {
		go l.notify() // for what came before there was anyone to tell
	}
}

func (l *Link) notify() {
	if h := l.handler.Load(); h != nil {
		l.disarm()
		(*h).Notify()
	}
}

func (l *Link) disarm() {
	if l.armed.Load() != 0 && l.armed.Swap(0) != 0 {
		l.cq.unpark()
	}
}

// complete applies one completion, under the completion queue's lock.
func (l *Link) complete(wc *verbs.WC) event {
	kind := wc.ID & kindMask
	switch {
	case wc.Status != verbs.Success:
		if kind == kindShared {
			l.rx.srq.discard(uint32(wc.ID))
		}
		if kind == kindOp {
			l.direct.failedOp.Store(wc.ID)
		}
		if wc.Status == verbs.RetryExceeded {
			l.noteSilence()
		}
		l.fail(completionError(wc.Status))
		return 0
	case kind >= kindRecv:
		return l.arrive(wc)
	}
	l.tx.done.Store(uint32(wc.ID))
	if kind == kindOp {
		return gotRoom | gotOp
	}
	return gotRoom
}

// announce tells whoever must know of the events, which are published already.
// A waiter sets its flag and then looks, so one of the two sees the other.
func (l *Link) announce(news event) {
	if news&gotRoom != 0 && l.closing.Load() {
		l.poke()
	}
	if news&event(l.armed.Load()) != 0 || news&gotOp != 0 || news&gotMessage != 0 && !l.spinning.Load() {
		l.notify()
	}
}

// ready reports whether w has come true, or the link has ended.
func (l *Link) ready(w link.Want) bool {
	return w&link.Message != 0 && l.rx.arrived.Load() != l.rx.lent.Load() ||
		w&link.Room != 0 && l.tx.done.Load() != l.tx.refusedAt.Load() ||
		l.ended.Load()
}

// Arm implements link.Link.
func (l *Link) Arm(w link.Want) bool {
	if l.ready(w) {
		return false
	}
	l.cq.park() // first, so that the count is never too low
	if l.armed.Or(uint32(w)) != 0 {
		l.cq.unpark()
	}
	if l.ready(w) {
		return false
	}
	l.cq.entry.Expect()
	return true
}

// PrepareSpin implements link.Link.
func (l *Link) PrepareSpin(w link.Want) bool {
	if !l.spinner.Begin() {
		return false
	}
	l.spinWant = w
	l.watchOp()
	l.spinning.Store(true)
	return true
}

// Spin implements link.Link. It polls the shared queue, and so serves the other
// links too.
func (l *Link) Spin() {
	if l.spinner.Spin(l.cq.slowness, l.spinLook) && !l.cq.spun.Load() {
		l.cq.spun.Store(true)
	}
	l.spinning.Store(false)
	// The caller will take one message. The peer may be stuck behind more, and
	// cannot nudge.
	if l.rx.unreleased() > 1 {
		l.notify()
	}
}

func (l *Link) look() bool {
	if l.ready(l.spinWant) || l.watchedOpDone() {
		return true
	}
	return l.cq.Poll() && l.ready(l.spinWant)
}

// Nudge implements link.Link. The peer's engine hears of every message anyway.
func (l *Link) Nudge() {}

// Pressure implements link.Link.
func (l *Link) Pressure() link.Pressure {
	if l.evicted.Load() || l.rx.srq != nil && l.rx.srq.urgent.Load() {
		return link.Urgent
	}
	return link.Relaxed
}

// Memory implements link.Link.
func (l *Link) Memory() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tx.held + l.rx.memory()
}
