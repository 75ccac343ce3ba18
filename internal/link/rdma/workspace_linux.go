package rdma

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

// workspace is what the links on one device share.
type workspace struct {
	home
	domain *physreg.Domain
	pool   *bufpool.Pool
	async  *rdmacm.Watcher

	// The lock of openWorkspaces guards these two.
	users int
	idle  *time.Timer

	inlineLimit atomic.Int32 // the most that is worth asking the device for

	trial trial

	mu  sync.Mutex
	cqs []*completionQueue
	srq *sharedQueue // made for the first link that wants it

	outages map[uint8]*outage // by port
}

func newWorkspace(h home) (*workspace, error) {
	d := h.dev
	domain, err := physreg.NewDomain(d.Context)
	if err != nil {
		return nil, rdmacm.Explain("making a protection domain", err)
	}
	w := &workspace{home: h, domain: domain, pool: bufpool.New(domain), outages: map[uint8]*outage{}}
	if !w.grantsAnyInline() {
		w.inlineLimit.Store(maxInline)
	}
	_, fd := d.Context.FDs()
	if w.async, err = rdmacm.Watch(fd, w.serveEvents); err != nil {
		_ = domain.Close()
		return nil, rdmacm.Explain("watching the device", err)
	}
	return w, nil
}

// close frees what is left when no link is. Failures mean that the device has
// gone, and its objects with it.
func (w *workspace) close() {
	w.async.Stop()
	for _, cq := range w.cqs {
		cq.close()
	}
	if w.srq != nil {
		w.srq.close()
	}
	w.pool.Close()
	_ = w.domain.Close()
}

// maxLanes is the most completion queues that are made only to spread the load.
const maxLanes = 16

// lanes is how many completion queues the first links are spread over. Each has a
// lock and an interrupt of its own.
func (w *workspace) lanes() int { return min(runtime.GOMAXPROCS(0)/2, w.dev.Attr.Vectors, maxLanes) }

// claimQueue returns a completion queue with room set aside for one more link: the
// one that has the fewest, or a new one.
func (w *workspace) claimQueue(srq *sharedQueue) (*completionQueue, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	cqs := slices.SortedFunc(slices.Values(w.cqs), func(a, b *completionQueue) int { return int(a.users.Load() - b.users.Load()) })
	if len(cqs) > 0 && len(cqs) < w.lanes() && cqs[0].users.Load() > 0 {
		if cq, err := w.addQueue(0, srq); err == nil {
			return cq, nil
		}
	}
	size := 0
	for _, cq := range cqs {
		if cq.claim(srq) {
			return cq, nil
		}
		// Each queue costs descriptors, so where they cannot grow, they double.
		size = max(size, 2*cq.outgrown())
	}
	return w.addQueue(size, srq)
}

func (w *workspace) addQueue(size int, srq *sharedQueue) (*completionQueue, error) {
	cq, err := newCompletionQueue(w.dev, len(w.cqs), size, srq)
	if err != nil && size > 0 {
		cq, err = newCompletionQueue(w.dev, len(w.cqs), 0, srq) // memory may be short
	}
	if err != nil {
		return nil, err
	}
	w.cqs = append(w.cqs, cq)
	return cq, nil
}

// sharedQueue returns the shared receive queue, or nil if the device has none.
// iWARP counts as having none: there, a message that finds it empty is fatal.
func (w *workspace) sharedQueue() (*sharedQueue, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if attr := &w.dev.Attr; w.srq == nil && !attr.IWARP && attr.MaxSRQ > 0 && attr.MaxSRQWR >= srqStart {
		srq, err := newSharedQueue(w)
		if err != nil {
			return nil, err
		}
		w.srq = srq
	}
	if w.srq != nil && w.srq.broken.Load() {
		return nil, nil
	}
	return w.srq, nil
}

func (w *workspace) queues() ([]*completionQueue, *sharedQueue) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.cqs), w.srq
}

func (w *workspace) links() []*Link {
	var links []*Link
	cqs, _ := w.queues()
	for _, cq := range cqs {
		links = append(links, cq.members()...)
	}
	return links
}

func (w *workspace) evictAll(cause error) {
	for _, l := range w.links() {
		l.evict(cause)
	}
}

// serveEvents passes the device's asynchronous events to those that they hit.
func (w *workspace) serveEvents() {
	for {
		event, err := w.dev.Context.NextEvent()
		if err != nil {
			return
		}
		w.handle(event)
	}
}

func (w *workspace) handle(event verbs.AsyncEvent) {
	cqs, srq := w.queues()
	ourSRQ := srq != nil && uintptr(srq.handle) == event.Object
	switch event.Type {
	case verbs.DeviceFatal:
		w.evictAll(errDeviceFatal)
	case verbs.PortUp, verbs.PortDown:
		w.portChanged(uint8(event.Object), event.Type == verbs.PortUp)
	case verbs.SRQLowWater:
		if ourSRQ {
			srq.refill()
		}
	case verbs.SRQError:
		if ourSRQ {
			srq.broken.Store(true)
			for _, l := range w.links() {
				if l.rx.srq != nil {
					l.evict(errQueueFailed)
				}
			}
		}
	case verbs.CQError:
		for _, cq := range cqs {
			if uintptr(cq.handle) == event.Object {
				cq.fail()
			}
		}
	default:
		for _, cq := range cqs {
			if l := cq.member(event.QPNum); l != nil && uintptr(l.qp) == event.Object {
				l.handle(event.Type)
			}
		}
	}
}
