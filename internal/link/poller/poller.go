package poller

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// pollStake is a poller's stake. It outlasts a wake-up, or two sleeping ends
	// would never catch each other awake, and a gRPC call's way through both programs.
	pollStake = 200 * time.Microsecond

	// messageWorth is what catching one message is worth to a poller. It is less than a
	// sleep, since one doorbell often serves several, and since the poller's turns
	// through Go's scheduler wake threads whose time no account sees.
	messageWorth = sleepCost / 2

	// answerWorth is what catching the answer of a lone conversation is worth. Both
	// programs stand still until it has come, and a sleep would cost each of them
	// the waking of several threads.
	answerWorth = 150 * time.Microsecond

	// pollerYield is how long an idle poller waits before it tries a yield.
	pollerYield = 30 * time.Microsecond

	// goschedEvery is how long an idle poller keeps other goroutines waiting. In a lone
	// conversation they are what its next message waits for.
	goschedEvery     = 10 * time.Microsecond
	loneGoschedEvery = time.Microsecond

	// A Gosched that takes longer than lostTurn stood behind a goroutine that only
	// computes. A sleeping source would have been served sooner.
	lostTurn = 5 * time.Millisecond

	// procsPerPoller is how many processors one poller can keep supplied.
	procsPerPoller = 4

	// MaxCount is the most that Count returns.
	MaxCount = 16
)

// poller is a goroutine that watches sources, and what it keeps between its runs.
type poller struct {
	warm atomic.Bool // it is running, or has a stake to start with
	_    [64]byte

	lastWake atomic.Int64 // when a doorbell last woke anyone

	mu      sync.Mutex
	joining []*Entry
	joined  atomic.Bool // joining is not empty
	running bool

	// The goroutine's own while it is running, and otherwise under mu.
	account account
	entries []*Entry
	lastHit *Entry
	yielder yielder
	_       [64]byte
}

var (
	pollers        [MaxCount]poller
	runningPollers atomic.Int32
)

// Count returns how many pollers the process may run now.
func Count() int {
	refreshProcs()
	return min(max(int(procs.Load())/procsPerPoller, 1), MaxCount)
}

// woken makes the poller warm if it could have caught this wake-up after the last.
func (p *poller) woken() {
	t := now()
	noteUnwatched()
	if t < 0 || t-time.Duration(p.lastWake.Swap(int64(t))) >= 2*pollStake || p.warm.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.running && p.account.open(pollStake) {
		p.warm.Store(true)
	}
}

// add reports whether the poller will watch e, and starts it if need be.
func (p *poller) add(e *Entry) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.running {
		if !p.warm.Load() || InBubble() {
			return false
		}
		p.running = true
		runningPollers.Add(1)
		go p.run(now())
	}
	p.joining = append(p.joining, e)
	p.joined.Store(true)
	return true
}

// run polls until no source is left. It was started at the given time.
func (p *poller) run(started time.Duration) {
	t := p.resumed(started)
	idleSince, ceded, cedeEvery := t, t, goschedEvery
	for p.admit() {
		saved := p.pollAll(t)
		p.yielder.looked(saved > 0)
		before := t
		t = now()
		if saved == 0 && len(p.entries) > 0 && p.yielder.yieldToPeer(t, t-idleSince >= pollerYield) {
			t = p.yielder.last
		}
		cede := len(p.entries) > 0 && (saved > 0 || t-ceded >= cedeEvery)
		if cede {
			t = p.yielder.yieldIfDue(t)
		}
		p.book(saved, t-before-p.yielder.takeLent())
		if cede {
			if !netTurn.takeIfDue(t, pollerTurn) {
				runtime.Gosched()
			}
			t = p.resumed(t)
			ceded = t
		}
		if saved == answerWorth {
			idleSince, cedeEvery = t, loneGoschedEvery
		} else if saved > 0 {
			idleSince, cedeEvery = t, goschedEvery
		}
	}
}

// resumed returns the time, for a poller that has been runnable since the given one.
func (p *poller) resumed(since time.Duration) time.Duration {
	t := now()
	if t-since >= lostTurn {
		p.book(0, t-since)
	}
	return t
}

// book enters a wait in the account, unless that is closed and the poller is leaving.
func (p *poller) book(saved, spent time.Duration) {
	if p.account.balance == 0 {
		return
	}
	if p.account.book(saved, spent); p.account.balance == 0 {
		p.warm.Store(false)
	}
}

func (p *poller) pollAll(t time.Duration) (total time.Duration) {
	patience := p.account.limit(pollStake)
	p.entries = slices.DeleteFunc(p.entries, func(e *Entry) bool {
		saved, keep := e.poll(t, patience)
		total += saved
		return !keep
	})
	return total
}

// admit adds the entries that are joining, and reports whether the poller has any.
// If not, it has ended.
func (p *poller) admit() bool {
	if len(p.entries) > 0 && !p.joined.Load() {
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.joining {
		e.idleSince = 0
	}
	p.entries = append(p.entries, p.joining...)
	clear(p.joining)
	p.joining = p.joining[:0]
	p.joined.Store(false)
	if len(p.entries) > 0 {
		return true
	}
	p.yielder.lastResort, p.lastHit, p.running = false, nil, false
	p.warm.Store(false)
	runningPollers.Add(-1)
	return false
}
