package rdma

import (
	"maps"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
)

// outageTick is how often the links of a port that is down are looked at.
const outageTick = 250 * time.Millisecond

// outage is a time for which a port is down. Links that stay idle may outlive it. A
// device should fail those that send, but Soft-RoCE on Linux 6.1 leaves their
// requests unanswered for ever, even once the port is back. So we time them too.
type outage struct{ over atomic.Bool }

func (w *workspace) portChanged(port uint8, up bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch o := w.outages[port]; {
	case up && o != nil:
		o.over.Store(true)
		delete(w.outages, port)
	case !up && o == nil:
		o = new(outage)
		w.outages[port] = o
		go w.watchOutage(port, o)
	}
}

// stall is a link's wait for a completion later than done.
type stall struct {
	done  uint32
	since time.Time
}

// watchOutage ends when the outage and the stalls that began in it have, or with
// the port's last link. It calls the device only through links, so it may outlive
// the workspace.
func (w *workspace) watchOutage(port uint8, o *outage) {
	stalls := map[*Link]stall{}
	for over := false; !over || len(stalls) > 0; time.Sleep(outageTick) {
		if !over {
			over = o.over.Load()
			links := slices.DeleteFunc(w.links(), func(l *Link) bool { return l.ep.Port() != port })
			if len(links) == 0 {
				return
			}
			for _, l := range links {
				if _, known := stalls[l]; !known {
					if done, due := l.completionDue(); due {
						stalls[l] = stall{done, time.Now()}
					}
				}
			}
		}
		maps.DeleteFunc(stalls, func(l *Link, s stall) bool {
			if l.tx.done.Load() == s.done && time.Since(s.since) > l.lossTimeout {
				l.fail(syscall.ETIMEDOUT)
			}
			return l.tx.done.Load() != s.done || l.cause.Load() != nil
		})
	}
}

// completionDue reports whether a completion later than done should come. One is
// asked for if any request has yet to be vouched for.
func (l *Link) completionDue() (done uint32, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause.Load() == nil {
		l.signalAll()
		l.flush()
	}
	done = l.tx.done.Load()
	return done, int32(l.tx.signalled-done) > 0
}
