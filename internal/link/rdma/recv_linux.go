package rdma

import (
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// recvDepth is the number of receive buffers of a link. Small as they start,
	// a thousand links need 26 MiB.
	recvDepth = 24

	recvRing = 32 // a power of two, no less than recvDepth
)

// arrival is a place in the ring of messages.
type arrival struct {
	buffer bufpool.Buffer // the link's own, posted for this message

	// Set by whoever polls.
	len     uint32
	revoked verbs.RKey // zero unless the message invalidated a key
	index   uint32     // of the shared buffer
	shared  []byte
}

// receiver is the receiving direction. The cursors count messages and wrap:
// released <= lent <= arrived <= released + recvDepth. Whoever polls moves
// arrived, and the engine the others.
type receiver struct {
	ring                    [recvRing]arrival
	released, lent, arrived atomic.Uint32

	srq     *sharedQueue
	size    int              // of the buffers that are posted from now on
	larger  []bufpool.Buffer // one for each smaller buffer in the ring
	repost  []verbs.RecvWR   // goes out with the next send; under Link.mu
	overrun bool             // under the completion queue's lock

	fetching bool // Grow has started a fetch, and not yet taken its outcome
	fetched  atomic.Pointer[[]bufpool.Buffer]
	growing  sync.WaitGroup // the goroutine that fetches
}

func (r *receiver) at(n uint32) *arrival { return &r.ring[n%recvRing] }

func (r *receiver) unreleased() int {
	released := r.released.Load()
	return int(r.arrived.Load() - released)
}

func recvRequest(id uint64, b bufpool.Buffer) verbs.RecvWR {
	mem := b.Bytes()
	return verbs.RecvWR{ID: id, Addr: verbs.Address(mem), Len: uint32(len(mem)), LKey: b.LKey()}
}

// start takes the link's own buffers, ready to be posted.
func (r *receiver) start(buffers []bufpool.Buffer) {
	r.size = bufpool.MinSize
	r.repost = make([]verbs.RecvWR, 0, recvDepth)
	for i, b := range buffers {
		r.ring[i].buffer = b
		r.repost = append(r.repost, recvRequest(kindRecv, b))
	}
}

// arrive publishes a message, under the completion queue's lock.
func (l *Link) arrive(wc *verbs.WC) event {
	r := &l.rx
	next := r.arrived.Load()
	// Only a shared queue can take more from a peer than the link has promised.
	if r.overrun = r.overrun || next-r.released.Load() >= recvDepth; r.overrun {
		if r.srq != nil {
			r.srq.discard(uint32(wc.ID))
		}
		l.fail(errOverrun)
		return 0
	}
	a := r.at(next)
	a.len, a.revoked = wc.Len, 0
	if key, ok := wc.Invalidated(); ok {
		a.revoked = key
	}
	if !wc.IsSend() {
		a.len = 0 // an RDMA write with immediate data filled no buffer
	}
	if r.srq != nil {
		a.shared, a.index = r.srq.take(uint32(wc.ID), a.len)
	}
	r.arrived.Store(next + 1)
	return gotMessage
}

// Next implements link.Link.
func (l *Link) Next() ([]byte, error) {
	r := &l.rx
	ended := l.ended.Load() // first, since no message arrives after it is set
	next := r.lent.Load()
	if next == r.arrived.Load() {
		if ended {
			return nil, *l.cause.Load()
		}
		return nil, nil
	}
	r.lent.Store(next + 1)
	a := r.at(next)
	if r.srq != nil {
		return a.shared, nil
	}
	return a.buffer.Bytes()[:a.len:a.len], nil
}

// Revoked implements link.Direct.
func (l *Link) Revoked() (link.Key, bool) {
	key := l.rx.at(l.rx.lent.Load() - 1).revoked
	return link.Key(key), key != 0
}

// Release implements link.Link.
func (l *Link) Release(n int) {
	r := &l.rx
	first := r.released.Load()
	if r.srq != nil {
		r.giveShared(first, first+uint32(n))
	} else {
		l.mu.Lock()
		for i := range uint32(n) {
			b := r.at(first + i).buffer
			if len(b.Bytes()) < r.size {
				l.work.pool.Put(b)
				b, r.larger = r.larger[len(r.larger)-1], r.larger[:len(r.larger)-1]
			}
			r.at(first + i + recvDepth).buffer = b
			r.repost = append(r.repost, recvRequest(kindRecv, b))
		}
		l.mu.Unlock()
	}
	r.released.Store(first + uint32(n))
}

// ReleaseNewest implements link.Remote. The lent messages are the engine's alone, so it
// may put them in any order.
func (l *Link) ReleaseNewest() {
	r := &l.rx
	for n := r.lent.Load() - 1; n != r.released.Load(); n-- {
		*r.at(n), *r.at(n - 1) = *r.at(n - 1), *r.at(n)
	}
	l.Release(1)
}

func (r *receiver) giveShared(from, to uint32) {
	for ; from != to; from++ {
		a := r.at(from)
		r.srq.give(a.index)
		a.shared = nil
	}
}

// Posted implements link.Link.
func (l *Link) Posted() int { return recvDepth - int(l.rx.lent.Load()-l.rx.released.Load()) }

// RecvSize implements link.Link. Buffers never shrink, so the oldest is the
// smallest.
func (l *Link) RecvSize() int {
	r := &l.rx
	if len(r.larger) == 0 || l.Posted() == 0 {
		return r.size
	}
	return len(r.at(r.lent.Load()).buffer.Bytes())
}

// Grow implements link.Grower. The buffers may have to be registered, which is slow,
// so a goroutine fetches them and a later call takes them.
func (l *Link) Grow(size int) int {
	r := &l.rx
	if size = bufferSize(size); r.srq != nil || size <= r.size {
		return r.size
	}
	if !r.fetching {
		r.fetching = true
		r.growing.Add(1)
		go l.fetchLarger(size, r.size)
	}
	fetched := r.fetched.Swap(nil)
	if fetched == nil {
		return 0
	}
	if r.fetching = false; len(*fetched) > 0 {
		for _, b := range r.larger {
			l.work.pool.Put(b)
		}
		r.larger, r.size = *fetched, len((*fetched)[0].Bytes())
	}
	return r.size
}

// fetchLarger settles for what the budget has left. It takes all the buffers at
// once, so that Grow can keep its word.
func (l *Link) fetchLarger(size, present int) {
	var buffers []bufpool.Buffer
	for ; size > present && buffers == nil; size /= 4 {
		buffers, _ = l.work.pool.Get(bufpool.Receive, size, recvDepth)
	}
	l.rx.fetched.Store(&buffers)
	l.rx.growing.Done()
	l.notify()
}

// bufferSize is the size of the pool's buffer for n bytes.
func bufferSize(n int) int { return bufpool.MinSize << (2 * classOf(n)) }

func (r *receiver) memory() int {
	if r.srq != nil {
		return r.unreleased() * r.size
	}
	total := len(r.larger) * r.size
	for i := range uint32(recvDepth) {
		total += len(r.at(r.released.Load() + i).buffer.Bytes())
	}
	return total
}

// free returns the buffers, once nothing can arrive any more.
func (r *receiver) free(pool *bufpool.Pool) {
	first := r.released.Load()
	if r.srq != nil {
		r.giveShared(first, r.arrived.Load())
		r.srq.links.Add(-1)
		return
	}
	for i := range uint32(recvDepth) {
		pool.Put(r.at(first + i).buffer)
	}
	if fetched := r.fetched.Load(); fetched != nil {
		r.larger = append(r.larger, *fetched...)
	}
	for _, b := range r.larger {
		pool.Put(b)
	}
}
