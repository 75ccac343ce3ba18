package rdma

import (
	"sync/atomic"
	"syscall"
	"time"
)

// stallLimit is longer than a device's own retries take.
const stallLimit = 5 * time.Second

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

// watchOutage ends one round after the outage, or with the port's last link. It
// calls the device only through links, so it may outlive the workspace.
func (w *workspace) watchOutage(port uint8, o *outage) {
	for last := false; !last; {
		last = o.over.Load()
		waiting, links := map[*Link]uint32{}, 0
		for _, l := range w.links() {
			if l.ep.Port() != port {
				continue
			}
			links++
			if done, due := l.completionDue(last); due {
				waiting[l] = done
			}
		}
		if links == 0 {
			return
		}
		time.Sleep(stallLimit)
		for l, done := range waiting {
			if l.tx.done.Load() == done {
				l.fail(syscall.ETIMEDOUT)
			}
		}
	}
}

// completionDue reports whether a completion later than done should come. With
// ask, one is asked for if any request has yet to be vouched for.
func (l *Link) completionDue(ask bool) (done uint32, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if ask && l.cause.Load() == nil {
		l.signalAll()
		l.flush()
	}
	done = l.tx.done.Load()
	return done, int32(l.tx.signalled-done) > 0
}
