//go:build !linux

package poller

import "time"

// Off Linux there are no links to poll.

const pollerTurn = 0

var netTurn turn

type turn struct{}

func (turn) retain()                           {}
func (turn) release()                          {}
func (turn) takeIfDue(_, _ time.Duration) bool { return false }

// YieldThread does nothing here.
func YieldThread() {}

func threadSwitches() int64 { return 0 }
