//go:build sdprun && linux

package main

import (
	"time"

	"github.com/sdpnet/sdpnet/internal/stream"
)

// A call on the anchor costs more here than in the kernel alone. So a busy connection whose
// link is missing or of little use is given back.

const (
	// Busy means a lap of calls within lapTime.
	lapCalls = 64
	lapTime  = 125 * time.Millisecond

	// A peer that is going to pair does so within trialTime. Two lone threads find processors
	// of their own in that time too, but with more connections a raw reader only gets busier.
	// A link that carries nothing either way gets the shortest trial.
	trialTime = 500 * time.Millisecond
	mostHaste = 8

	// A large transfer loses little, and small messages are likely to follow it.
	bulkTrial = 5 * time.Second
)

// A link that carries one direction about pays for the other, unless its writes must wait.
func isPoor(lap stream.Lap) bool {
	return !lap.Paired || lap.Missed > 2*lap.Served || lap.InStep && 2*lap.Missed > lap.Served
}

func trialOf(lap stream.Lap) time.Duration {
	switch {
	case !lap.Paired:
		return trialTime
	case lap.Bulk:
		return bulkTrial
	case lap.InStep:
		return trialTime / time.Duration(min(max(adopted.Load(), 1), mostHaste))
	case lap.Served == 0:
		return trialTime / mostHaste
	}
	return trialTime
}

// endLap returns for how long all laps have been both busy and poor.
func (c *conn) endLap(poor bool) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if !poor || now.Sub(c.lapAt) > lapTime {
		c.poorSince = now
	}
	c.lapAt = now
	return now.Sub(c.poorSince)
}

// givesUp comes before each read and write, and reports whether it has released the connection.
func (c *conn) givesUp() bool {
	if c.calls.Add(1)%lapCalls != 0 {
		return false
	}
	lap := c.stream.EndLap()
	if c.endLap(isPoor(lap)) < trialOf(lap) || c.stream.Detach() != nil {
		return false
	}
	reason := "the link has been of little use"
	if !lap.Paired {
		reason = "the peer has not paired"
	}
	settings.Log.Debug("sdpnet: giving a connection back to TCP", "remote", c.socket.remote, "reason", reason)
	c.end(release)
	return true
}
