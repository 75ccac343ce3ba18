package poller

import "time"

const (
	// sleepCost is the processor time that the two ends spend on one sleep and its
	// wake-up. It is what catching a message awake is worth.
	sleepCost = 10 * time.Microsecond

	// maxBalance bounds the waiting that can follow the end of all traffic. An eighth
	// of it outlasts a time slice that the peer loses.
	maxBalance = 40 * time.Millisecond

	// provenBalance is the balance at which earlier failures are forgotten.
	provenBalance = time.Millisecond

	// Each overdraftUnit of an overdraft adds as much to the pause as the failure
	// itself does. A wait that lost a time slice thus stops the next tries for long.
	overdraftUnit = 64 * time.Microsecond

	maxFailures = 4    // each quadruples the pause
	maxPause    = 8192 // in waits
)

// account weighs the time that is spent awake against the time that it saves.
// The package comment has the policy. The zero value is ready.
type account struct {
	balance  time.Duration
	pause    int32 // how many more waits sleep at once
	failures uint8 // stakes that were lost in a row
}

// open reports whether the wait that begins now may stay awake.
func (a *account) open(stake time.Duration) bool {
	if a.balance > 0 {
		return true
	}
	if a.pause > 0 {
		a.pause--
		return false
	}
	a.balance = stake
	return true
}

// limit is the longest that one wait may stay awake.
func (a *account) limit(stake time.Duration) time.Duration {
	return min(a.balance, stake+a.balance/8)
}

// book records a wait that was awake for spent, and saved as much as saved.
func (a *account) book(saved, spent time.Duration) {
	a.balance = min(a.balance+saved-spent, maxBalance)
	switch {
	case a.balance >= provenBalance:
		a.failures = 0
	case a.balance <= 0:
		a.pause = int32(min((1-a.balance/overdraftUnit)<<(2*a.failures)-1, maxPause))
		a.balance, a.failures = 0, min(a.failures+1, maxFailures)
	}
}
