package rdma

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// linkEntries is the most completions that one link can have waiting: on an
	// error, unsignalled requests complete too.
	linkEntries = sendDepth + recvDepth

	cqStart   = 1<<9 - 1 // devices round up to a power of two, less one
	cqLimit   = 1<<16 - 1
	pollBatch = 32
)

// A work request's ID is its kind in the upper half, and a number in the lower.
const (
	kindSend   = iota << 32 // the request's sequence number
	kindOp                  // the same, for PostOps
	kindRecv                // nothing: a link's receives complete in order
	kindShared              // the buffer's index in the shared receive queue

	kindMask = 0xffffffff << 32
)

// completionQueue serves both queues of many links. It is a poller.Source.
type completionQueue struct {
	handle  verbs.CQ
	channel verbs.CompChannel
	watcher *rdmacm.Watcher
	entry   *poller.Entry
	broken  atomic.Bool
	users   atomic.Int32 // links that have claimed room
	attr    *verbs.DeviceAttr

	waking

	mu      sync.Mutex // held while polling, so that completions stay in order
	links   map[uint32]*Link
	srq     *sharedQueue // set once room is claimed for all of its buffers
	size    int
	limit   int  // on size
	fixed   bool // it cannot grow
	claimed int
	pinned  queueMemory
	batch   [pollBatch]verbs.WC
	count   Counters
}

// newCompletionQueue returns a queue with room claimed for one link, and of
// about the given size if that is more.
func newCompletionQueue(d *rdmacm.Device, vector, size int, srq *sharedQueue) (*completionQueue, error) {
	q := &completionQueue{attr: &d.Attr, links: map[uint32]*Link{}, limit: min(d.Attr.MaxCQE, cqLimit)}
	q.claimed = q.need(srq)
	q.srq, q.size = srq, q.sizeFor(max(q.claimed, size))
	if q.size < q.claimed {
		return nil, rdmacm.Explain("ibv_create_cq", errQueueFailed)
	}
	q.users.Store(1)
	channel, fd, err := d.Context.CreateCompChannel()
	if err != nil {
		return nil, rdmacm.Explain("ibv_create_comp_channel", err)
	}
	q.channel = channel
	if q.handle, err = d.Context.CreateCQ(q.size, channel, vector); err != nil {
		_ = channel.Destroy()
		return nil, rdmacm.Explain("ibv_create_cq", err)
	}
	q.pinned.set(q.attr, (q.size+1)*completionBytes)
	q.slowness = q.measureSlowness()
	q.entry = poller.NewEntry(q)
	q.resume = q.entry.Rung
	q.armed.Store(true)
	if err = q.handle.Arm(); err == nil {
		q.watcher, err = rdmacm.Watch(fd, q.rung)
	}
	if err != nil {
		q.close()
		return nil, rdmacm.Explain("watching a completion queue", err)
	}
	return q, nil
}

func (q *completionQueue) close() {
	if q.watcher != nil {
		q.watcher.Stop()
	}
	q.entry.Close()
	if q.review != nil {
		q.review.Stop()
	}
	_ = q.handle.Destroy()
	_ = q.channel.Destroy()
	q.pinned.set(q.attr, 0)
	retire(q.count)
}

// need is the room that a new link needs. One that ignores its credits could
// fill every shared buffer, and must not overrun the queue by that.
func (q *completionQueue) need(srq *sharedQueue) int {
	if srq != nil && q.srq == nil {
		return linkEntries + srqLimit
	}
	return linkEntries
}

func (q *completionQueue) sizeFor(entries int) int {
	size := cqStart
	for size < entries {
		size = 2*size + 1
	}
	return min(size, q.limit)
}

// claim sets room aside for one more link, and resizes the queue if it must.
func (q *completionQueue) claim(srq *sharedQueue) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	total := q.claimed + q.need(srq)
	if total > q.limit || q.broken.Load() {
		return false
	}
	if total > q.size {
		if !resizesSafely(q.attr) || calls.resizeCQ(q.handle, q.sizeFor(total)) != nil {
			q.limit, q.fixed = q.size, true
			return false
		}
		q.size = q.sizeFor(total)
		q.pinned.set(q.attr, (q.size+1)*completionBytes)
	}
	q.claimed = total
	q.users.Add(1)
	if srq != nil {
		q.srq = srq
	}
	return true
}

// outgrown returns the size of a queue that could not be resized, or else zero.
func (q *completionQueue) outgrown() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.fixed {
		return q.size
	}
	return 0
}

// unclaim gives a link's room back, once its queue pair is destroyed.
func (q *completionQueue) unclaim() {
	q.drain()
	q.mu.Lock()
	q.claimed -= linkEntries
	q.users.Add(-1)
	q.mu.Unlock()
}

// join starts the dispatch to l, which has posted nothing yet.
func (q *completionQueue) join(l *Link) {
	q.drain() // an earlier queue pair may have had the same number
	q.mu.Lock()
	q.links[l.qpNum] = l
	q.mu.Unlock()
}

// leave ends the dispatch to l.
func (q *completionQueue) leave(l *Link) {
	q.mu.Lock()
	delete(q.links, l.qpNum)
	q.mu.Unlock()
}

func (q *completionQueue) member(qpNum uint32) *Link {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.links[qpNum]
}

func (q *completionQueue) members() []*Link {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Values(q.links))
}

// fail ends the links of a queue that no longer works.
func (q *completionQueue) fail() {
	if !q.broken.Swap(true) {
		for _, l := range q.members() {
			l.evict(errQueueFailed)
		}
	}
}

// drain dispatches at least the completions that are in the queue now.
func (q *completionQueue) drain() {
	for seen := 0; seen <= cqLimit; seen += pollBatch {
		q.mu.Lock()
		if q.dispatch() < pollBatch {
			return
		}
	}
}

// dispatch polls one batch and returns its size. It is called with mu held, and
// drops it before it notifies anyone.
func (q *completionQueue) dispatch() int {
	n, err := q.handle.Poll(q.batch[:])
	if n == 0 {
		q.count.EmptyPolls++
		q.mu.Unlock()
		if err != nil {
			q.fail()
		}
		return 0
	}
	q.count.Polls++
	var (
		touched [pollBatch]*Link
		news    [pollBatch]event
		links   int
		l       *Link
	)
	for i := range q.batch[:n] {
		wc := &q.batch[i]
		if l == nil || l.qpNum != wc.QPNum {
			l = q.links[wc.QPNum]
		}
		if wc.ID&kindMask < kindRecv {
			q.count.SendCompletions++
		} else {
			q.count.RecvCompletions++
		}
		if l == nil {
			if wc.ID&kindMask == kindShared {
				q.srq.discard(uint32(wc.ID))
			}
			continue
		}
		at := slices.Index(touched[:links], l)
		if at < 0 {
			at, touched[links] = links, l
			links++
		}
		news[at] |= l.complete(wc)
	}
	q.mu.Unlock()
	for i, l := range touched[:links] {
		l.announce(news[i])
	}
	return n
}
