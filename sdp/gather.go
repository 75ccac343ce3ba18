package sdp

import "time"

const (
	// gatherDelay is the longest that a gathered write waits.
	gatherDelay = 500 * time.Microsecond

	// streamAfter is how many small writes with no Read between them make a stream.
	// Only those are timed.
	streamAfter = 4

	// maxSendTime is the most that one write can add to gathering.backlog, so that
	// a writer which was merely descheduled is not taken for one that is held up.
	maxSendTime = gatherDelay / 8

	// maxBacklog lets gathering outlast a few periods in which the writer did not run.
	maxBacklog = 2 * gatherDelay
)

// gathering puts small writes together in one message, on a link to another host.
// It begins after each write if the program has called SetNoDelay(false). Otherwise
// it begins once a stream of small writes has spent gatherDelay more inside Write
// than outside. So a lone write or a short burst leaves at once, and no write waits
// for longer than the sends before it have held its writer up.
type gathering struct {
	possible bool // the link is remote
	asked    bool // SetNoDelay(false)
	active   bool // small writes stay in the open message until the timer fires
	timer    *time.Timer

	writes   int           // small ones: since the timer started if active, or else since the last Read
	readAt   uint64        // BytesReceived at the last small write
	lastEnd  time.Time     // of the last timed write
	sendTime time.Duration // what that took
	backlog  time.Duration // the time inside timed writes, less the time between them
}

// beginWrite returns the time if a write of n bytes should be timed for endWrite.
func (c *Conn) beginWrite(n int) (start time.Time, timed bool) {
	g := &c.out.gather
	if n >= unlockedCopy || g.asked {
		return start, false
	}
	if g.readAt != c.count.BytesReceived {
		g.readAt, g.writes, g.backlog = c.count.BytesReceived, 0, 0
	}
	if g.writes++; g.active || g.writes <= streamAfter {
		return start, false
	}
	return time.Now(), true
}

func (c *Conn) endWrite(start time.Time) {
	g, end := &c.out.gather, time.Now()
	g.sendTime = min(end.Sub(start), maxSendTime)
	g.backlog = max(g.backlog-start.Sub(g.lastEnd), 0) + g.sendTime
	if g.lastEnd = end; g.backlog >= gatherDelay && !c.ending.closed {
		c.startGathering()
	}
}

func (c *Conn) startGathering() {
	g := &c.out.gather
	if g.active {
		return
	}
	g.active, g.writes = true, 0
	if g.timer == nil {
		g.timer = time.AfterFunc(gatherDelay, c.onGatherTimer)
	} else {
		g.timer.Reset(gatherDelay)
	}
}

func (c *Conn) stopGathering() {
	c.out.gather.active, c.out.gather.backlog = false, 0
	c.sendOpen(false)
}

// onGatherTimer sends what has gathered. Gathering goes on while sending the writes
// one by one would have taken most of the time, over the last few periods.
func (c *Conn) onGatherTimer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := &c.out.gather
	g.backlog = min(g.backlog+time.Duration(g.writes)*g.sendTime-gatherDelay/2, maxBacklog)
	goOn := g.active && g.backlog > 0
	if g.asked {
		goOn = c.out.open != nil
	}
	if !goOn || c.ending.closed {
		c.stopGathering()
		return
	}
	g.active = false
	c.sendOpen(false)
	c.startGathering()
}
