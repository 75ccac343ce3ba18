package rdma

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

const (
	srqBufferSize = bufpool.MaxSize / 4

	// The queue doubles from srqStart buffers to srqLimit, or a quarter of the
	// memlock limit, each time that it falls to its low-water mark (a quarter)
	// or has more links than buffers.
	srqStart = 64
	srqLimit = 1024

	// srqChain is how many free buffers are worth a cgo call.
	srqChain = 16

	srqRetry = time.Second
)

// noBuffer is the index of a message that was copied out of its shared buffer.
const noBuffer = ^uint32(0)

// sharedQueue is a shared receive queue.
//
// Links promise their peers more buffers than it has. If it runs empty, the
// senders' devices wait and try again. Stalled connections cannot keep it so:
// the last eighth of the buffers is never lent, and a message that lands in one
// is copied to the heap.
type sharedQueue struct {
	w      *workspace
	handle verbs.SRQ
	broken atomic.Bool
	urgent atomic.Bool // links hold too many buffers
	links  atomic.Int32

	growing sync.Mutex // comes before mu

	mu      sync.Mutex
	buffers []bufpool.Buffer
	limit   int
	lent    int
	free    []verbs.RecvWR // not posted yet
	closed  bool
	pinned  queueMemory
	count   Counters
}

func newSharedQueue(w *workspace) (*sharedQueue, error) {
	limit := int(min(srqLimit, int64(w.dev.Attr.MaxSRQWR), physreg.Limit()/4/srqBufferSize))
	s := &sharedQueue{w: w, limit: max(limit, srqStart)}
	var err error
	if s.handle, err = w.domain.PD().CreateSRQ(s.limit); err != nil {
		return nil, rdmacm.Explain("ibv_create_srq", err)
	}
	s.pinned.set(&w.dev.Attr, s.limit*2*receiveBytes)
	if err := s.add(srqStart); err != nil {
		s.close()
		return nil, rdmacm.Explain("filling the shared receive queue", err)
	}
	return s, nil
}

func (s *sharedQueue) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	_ = s.handle.Destroy()
	s.pinned.set(&s.w.dev.Attr, 0)
	for _, b := range s.buffers {
		s.w.pool.Put(b)
	}
	retire(s.count)
}

// add posts n more buffers, and asks for the next low-water event.
func (s *sharedQueue) add(n int) error {
	buffers, err := s.w.pool.Get(bufpool.Essential, srqBufferSize, n)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range buffers {
		s.buffers = append(s.buffers, b)
		s.recycle(uint32(len(s.buffers) - 1))
	}
	s.post()
	if err != nil {
		return err
	}
	return s.arm()
}

func (s *sharedQueue) arm() error {
	if s.closed || len(s.buffers) >= s.limit {
		return nil
	}
	return s.handle.Arm(len(s.buffers) / 4)
}

// refill answers the low-water event. If memory is short, it pauses before it
// asks for the next, which could come at once.
func (s *sharedQueue) refill() {
	s.growing.Lock()
	defer s.growing.Unlock()
	s.mu.Lock()
	n := min(len(s.buffers), s.limit-len(s.buffers))
	s.mu.Unlock()
	if s.add(n) != nil {
		time.AfterFunc(srqRetry, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			_ = s.arm() // the queue works without the event
		})
	}
}

// join counts a new link. The low-water event comes too late for a message on
// every link at once, and a crowd of senders that try again slows the refill.
func (s *sharedQueue) join() {
	links := int(s.links.Add(1))
	s.mu.Lock()
	outnumbered := links == len(s.buffers)+1 && links <= s.limit
	s.mu.Unlock()
	if outnumbered {
		s.refill()
	}
}

// take returns the n bytes that have arrived in a buffer, and the index to give
// back afterwards.
func (s *sharedQueue) take(index, n uint32) ([]byte, uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	data := s.buffers[index].Bytes()[:n:n]
	total := len(s.buffers)
	if total-s.lent <= total/8 {
		data = bytes.Clone(data)
		s.recycle(index)
		s.post()
		return data, noBuffer
	}
	if s.lent++; total-s.lent <= total/4 && !s.urgent.Swap(true) {
		go s.reclaim()
	}
	s.postIfDue()
	return data, index
}

// reclaim prompts the engines that sit on buffers to look at Pressure.
func (s *sharedQueue) reclaim() {
	for _, l := range s.w.links() {
		if l.rx.srq != nil && l.rx.unreleased() > 0 {
			l.notify()
		}
	}
}

// give takes back a buffer that take lent.
func (s *sharedQueue) give(index uint32) {
	if index == noBuffer {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lent--; s.lent <= len(s.buffers)/2 && s.urgent.Load() {
		s.urgent.Store(false)
	}
	s.recycle(index)
	s.postIfDue()
}

// discard takes back a buffer whose message nobody wants.
func (s *sharedQueue) discard(index uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recycle(index)
	s.postIfDue()
}

func (s *sharedQueue) recycle(index uint32) {
	s.free = append(s.free, recvRequest(kindShared|uint64(index), s.buffers[index]))
}

func (s *sharedQueue) postIfDue() {
	if len(s.free) >= srqChain || s.lent+len(s.free) > len(s.buffers)/2 {
		s.post()
	}
}

func (s *sharedQueue) post() {
	if len(s.free) == 0 || s.closed {
		return
	}
	s.count.Posts++
	s.count.RecvChains++
	if s.handle.Post(s.free) != nil && !s.broken.Load() {
		go s.w.handle(verbs.AsyncEvent{Type: verbs.SRQError, Object: uintptr(s.handle)})
	}
	s.free = s.free[:0]
}
