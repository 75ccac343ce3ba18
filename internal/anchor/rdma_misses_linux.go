package anchor

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
)

const (
	// A peer that kept a dial waiting is left alone for firstMissPause, and for
	// twice as long after each further miss.
	firstMissPause = 5 * time.Second
	lastMissPause  = 5 * time.Minute

	// A refusal is quick, and the listener may be about to start. So one is
	// believed only after this many in a second, and only for that second.
	refusalsPerSecond = 16

	// maxListeners is the most listeners that we remember anything of.
	maxListeners = 4096
)

// missCache spares dials the wait for listeners without RDMA.
type missCache struct {
	mu     sync.Mutex
	misses map[netip.AddrPort]miss
}

type miss struct {
	why      *config.Unavailable
	until    time.Time
	pause    time.Duration // zero for refusals
	refusals int
	patience time.Duration // of the dial that was kept waiting
}

// hasty reports whether the miss says little to a dial with the given patience.
// So one dial with a short deadline does not send all the others to TCP.
func (m miss) hasty(patience time.Duration) bool { return m.pause > 0 && patience > 2*m.patience }

// recall returns the reason not to try remote now, or nil.
func (c *missCache) recall(remote netip.AddrPort, patience time.Duration, now time.Time) error {
	c.mu.Lock()
	m, ok := c.misses[remote]
	c.mu.Unlock()
	if !ok || !now.Before(m.until) || m.hasty(patience) || m.pause == 0 && m.refusals < refusalsPerSecond {
		return nil
	}
	why := *m.why
	why.Cause += fmt.Sprintf(" (remembered for another %v)", m.until.Sub(now).Round(time.Millisecond))
	return &why
}

// record notes how a dial ended. Failures of our own are not the peer's.
func (c *missCache) record(remote netip.AddrPort, err error, patience time.Duration, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.misses[remote]
	why, unavailable := errors.AsType[*config.Unavailable](err)
	switch {
	case err == nil:
		delete(c.misses, remote)
		return
	case !unavailable:
		return
	case errors.Is(err, syscall.ETIMEDOUT):
		if m.hasty(patience) {
			m = miss{}
		}
		if m.pause > 0 && now.Before(m.until) {
			return // dials that waited together count once
		}
		m.patience = patience
		m.pause = min(max(2*m.pause, firstMissPause), lastMissPause)
		m.until = now.Add(m.pause)
	case errors.Is(err, syscall.ECONNREFUSED):
		if m.pause > 0 || !now.Before(m.until) {
			m = miss{until: now.Add(time.Second)}
		}
		m.refusals++
	default:
		return
	}
	m.why = why
	c.makeRoom(now)
	c.misses[remote] = m
}

func (c *missCache) makeRoom(now time.Time) {
	if c.misses == nil {
		c.misses = map[netip.AddrPort]miss{}
	}
	if len(c.misses) >= maxListeners {
		maps.DeleteFunc(c.misses, func(_ netip.AddrPort, m miss) bool {
			return now.After(m.until) || len(c.misses) > maxListeners*3/4
		})
	}
}
