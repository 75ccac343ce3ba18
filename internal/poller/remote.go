package poller

import (
	"runtime"
	"time"
)

const (
	// remoteSpinLimit bounds one spin for another host: a round trip, and the time
	// that a quick server takes.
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
// on the same budget. The zero value is ready.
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
	start := now()
	if procs.Load() == 1 {
		netTurn.takeIfDue(start, 0)
	} else if start-r.ceded >= min(slowness*remoteCedeEvery, slowestCede) {
		runtime.Gosched()
		start = now()
		r.ceded = start
	}
	hit := spinRemote(start, slowness, ready)
	spinners.Add(-1)
	r.s.tries.record(hit)
	return hit
}

func spinRemote(start, slowness time.Duration, ready func() bool) bool {
	const looks = 16 // each is a cgo call, so there is no need to pause
	for yielded := start; ; {
		for range looks {
			if ready() {
				return true
			}
		}
		t := now()
		if t-start >= slowness*remoteSpinLimit {
			return false
		}
		if t-yielded >= slowness*remoteYieldEvery {
			yieldThread()
			yielded = t
		}
	}
}
