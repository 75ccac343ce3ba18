package poller

import (
	"runtime"
	"time"
)

const (
	// remoteSpinLimit bounds one spin for another host: a round trip, and the time
	// that a quick server takes. It is also what a spin that succeeds is worth, as a
	// sleep costs an interrupt as well as a wake-up.
	remoteSpinLimit = 50 * time.Microsecond

	// remoteYieldEvery is how often a long spin offers its processor, which a
	// software device may need to deliver the very message.
	remoteYieldEvery = 10 * time.Microsecond

	// A goroutine whose spins all succeed goes through Go's scheduler this often.
	// That sets a thread to watch the network and the timers. And after 10 ms
	// without it the runtime would take the processor from a cgo call, and then
	// wake its monitor thread every 20 µs.
	remoteCedeEvery = 500 * time.Microsecond
	slowestCede     = 5 * time.Millisecond
)

// RemoteSpinner is a Spinner for a link whose peer is on another host. It draws
// on the same seats. The zero value is ready.
type RemoteSpinner struct {
	s     Spinner
	ceded time.Duration
}

// Begin reports whether to spin. If so, Spin must follow.
func (r *RemoteSpinner) Begin() bool { return r.s.Begin() }

// Spin calls ready until it returns true or time is up, and reports which. The
// limits weigh waiting against the cost of a wake-up, so they are multiplied by
// slowness: how many times slower than usual this machine is.
func (r *RemoteSpinner) Spin(slowness time.Duration, ready func() bool) bool {
	defer seats[r.s.place].leave()
	start := now()
	if start < 0 {
		return false
	}
	if procs.Load() == 1 {
		netTurn.takeIfDue(start, 0)
	} else if start-r.ceded >= min(slowness*remoteCedeEvery, slowestCede) {
		runtime.Gosched()
		start = now()
		r.ceded = start
	}
	hit, took := spinRemote(start, slowness, ready)
	var saved time.Duration
	if hit {
		saved = remoteSpinLimit
	}
	r.s.account.book(saved, took/slowness)
	return hit
}

func spinRemote(start, slowness time.Duration, ready func() bool) (hit bool, took time.Duration) {
	const looks = 16 // each is a cgo call, so there is no need to pause
	for t, yielded := start, start; ; {
		for range looks {
			if ready() {
				return true, t - start
			}
		}
		if t = now(); t-start >= slowness*remoteSpinLimit {
			return false, t - start
		}
		if t-yielded >= slowness*remoteYieldEvery {
			YieldThread()
			yielded = t
		}
	}
}
