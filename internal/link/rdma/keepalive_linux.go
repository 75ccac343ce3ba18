package rdma

import "time"

// probeSlots is how many moments a keepalive period has for probes. Links that
// probe at the same moment share the wake-ups, which are most of the cost.
const probeSlots = 16

var epoch = time.Now()

func untilProbe(idle time.Duration) time.Duration { return untilSlot(time.Since(epoch), idle) }

// untilSlot returns the time from now to the last slot that is at most idle away.
func untilSlot(now, idle time.Duration) time.Duration {
	slot := max(idle/probeSlots, 1)
	return idle - (now%slot+idle%slot)%slot
}

// SetKeepAlive implements link.Remote. A probe costs less than telling whether
// the link has been idle, so one goes out in every period.
func (l *Link) SetKeepAlive(idle time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	t.keepAlive = idle
	switch {
	case t.keepAliveTimer == nil && idle > 0:
		t.keepAliveTimer = time.AfterFunc(untilProbe(idle), l.onKeepAlive)
	case idle > 0:
		t.keepAliveTimer.Reset(untilProbe(idle))
	case t.keepAliveTimer != nil:
		t.keepAliveTimer.Stop()
	}
}

func (l *Link) onKeepAlive() {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	if t.stopped || t.keepAlive <= 0 || l.cause.Load() != nil {
		return
	}
	// A request that is still out is as good as a probe.
	if l.Completed(t.signalled) {
		t.probe()
		l.flush()
	}
	t.keepAliveTimer.Reset(untilProbe(t.keepAlive))
}
