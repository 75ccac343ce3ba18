package rdma

import (
	"sync/atomic"
	"time"
)

// reviewEvery is how long a completion that nobody waits for may go unseen, just
// after the queue has been busy.
const reviewEvery = 10 * time.Millisecond

// waking is how a completion queue gets attention.
//
// An armed queue costs an interrupt and a thread's wake-up for each completion,
// even if a spinner takes it first. So while spinners keep coming and nobody is
// parked, the queue is left unarmed, and a timer reviews that.
type waking struct {
	slowness time.Duration // a factor for the limits on spinning

	// armed is set from the request for a wake-up until that has been fetched,
	// so the channel never holds more than one.
	armed atomic.Bool

	spun      atomic.Bool  // a spin has paid since the last Sleep
	parked    atomic.Int32 // waiters that depend on being notified
	unwatched atomic.Bool  // the queue is left to the spinners
	review    *time.Timer  // under the poller's entry
	resume    func()       // ends that; bound once, so that parking allocates nothing
}

// rung runs on the watcher's goroutine.
func (q *completionQueue) rung() {
	if q.channel.NextEvent() == nil {
		wakeups.Add(1)
		q.armed.Store(false)
		q.entry.Rung()
	}
}

// Poll dispatches one batch, unless someone else is doing so.
func (q *completionQueue) Poll() bool {
	return q.mu.TryLock() && q.dispatch() > 0
}

// Sleep makes sure that the queue will be looked at again, and reports whether
// it was empty after that.
func (q *completionQueue) Sleep() bool {
	if q.spun.Swap(false) && !q.armed.Load() {
		// park counts itself and then looks, so one of us sees the other.
		q.unwatched.Store(true)
		if q.parked.Load() == 0 {
			if q.review == nil {
				q.review = time.AfterFunc(reviewEvery, q.resume)
			} else {
				q.review.Reset(reviewEvery)
			}
			return true
		}
	}
	q.unwatched.Store(false)
	if !q.armed.Swap(true) && q.handle.Arm() != nil {
		q.fail()
	}
	q.mu.Lock()
	return q.dispatch() == 0
}

// park adds a waiter that must hear of completions at once, until unpark.
func (q *completionQueue) park() {
	q.parked.Add(1)
	// Expect would not do: the poller may be just letting go of the queue.
	if q.unwatched.Load() && q.unwatched.Swap(false) {
		go q.resume()
	}
}

func (q *completionQueue) unpark() { q.parked.Add(-1) }

// measureSlowness times the empty queue against an ordinary server's.
func (q *completionQueue) measureSlowness() time.Duration {
	const (
		polls     = 16
		usualPoll = 40 * time.Nanosecond
		limit     = 40
	)
	best := time.Hour
	for range 8 {
		start := time.Now()
		for range polls {
			_, _ = q.handle.Poll(q.batch[:1])
		}
		best = min(best, time.Since(start))
	}
	return min(max(best/polls/usualPoll, 1), limit)
}
