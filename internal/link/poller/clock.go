package poller

import "time"

var epoch = time.Now()

// now is a monotonic clock that never reads zero. It is negative in a synctest
// bubble, whose time starts in the year 2000.
func now() time.Duration { return time.Since(epoch) + 1 }

// InBubble reports whether the caller runs in a testing/synctest bubble, which is
// the only place where the time has no monotonic reading.
func InBubble() bool {
	t := time.Now()
	return t == t.Round(0) //nolint:staticcheck // Equal would ignore the reading
}
