package rdma

import (
	"sync"
	"sync/atomic"
)

// Counters count the work of the data path, for benchmarks and tests. Each
// lives under a lock that the data path holds anyway.
type Counters struct {
	Messages       uint64 // sent
	InlineMessages uint64

	Posts      uint64 // cgo calls that posted requests
	Doorbells  uint64 // chains of sends
	RecvChains uint64 // chains of receives

	Polls      uint64 // cgo calls that found completions
	EmptyPolls uint64 // and those that found none

	SendCompletions, RecvCompletions uint64

	Wakeups uint64 // through a completion channel; each is a cgo call to arm and one to fetch
}

func (c *Counters) add(o Counters) {
	c.Messages += o.Messages
	c.InlineMessages += o.InlineMessages
	c.Posts += o.Posts
	c.Doorbells += o.Doorbells
	c.RecvChains += o.RecvChains
	c.Polls += o.Polls
	c.EmptyPolls += o.EmptyPolls
	c.SendCompletions += o.SendCompletions
	c.RecvCompletions += o.RecvCompletions
}

var wakeups atomic.Uint64

var retired struct {
	sync.Mutex
	Counters
}

// retire keeps the counts of a link or queue that is going.
func retire(c Counters) {
	retired.Lock()
	retired.add(c)
	retired.Unlock()
}

// ReadCounters sums the process's counters. A link that is being freed just
// then may be missed.
func ReadCounters() Counters {
	retired.Lock()
	sum := retired.Counters
	retired.Unlock()
	sum.Wakeups = wakeups.Load()
	for _, w := range workspaces() {
		cqs, srq := w.queues()
		for _, q := range cqs {
			q.mu.Lock()
			sum.add(q.count)
			q.mu.Unlock()
		}
		if srq != nil {
			srq.mu.Lock()
			sum.add(srq.count)
			srq.mu.Unlock()
		}
		for _, l := range w.links() {
			l.mu.Lock()
			sum.add(l.count)
			l.mu.Unlock()
		}
	}
	return sum
}
