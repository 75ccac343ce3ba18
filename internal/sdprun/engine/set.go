//go:build sdprun && linux

package main

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// sets are the program's epoll sets that have had an adopted connection, by their descriptors.
var sets [limit]atomic.Pointer[set]

type set struct {
	mu      sync.Mutex
	lively  []*member // a look costs nothing for the others
	waiters []*waiter
}

// A member is a connection's wish to be read, as the program has told the kernel.
type member struct {
	conn  *conn
	set   *set
	event unix.EpollEvent

	// Under set.mu.
	listed   bool
	reported uint64 // the stamp of its last edge
}

const readable = unix.EPOLLIN | unix.EPOLLRDNORM

// watch follows epoll_ctl. A nil event removes c from its set.
func (c *conn) watch(epoll int, event *unix.EpollEvent) {
	if event == nil || event.Events&readable == 0 {
		c.member.Store(nil)
		return
	}
	sets[epoll].CompareAndSwap(nil, new(set))
	if m := (&member{conn: c, set: sets[epoll].Load(), event: *event}); m.set != nil {
		c.member.Store(m)
		m.set.stir(m)
	}
}

func (s *set) stir(m *member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !m.listed {
		m.listed, s.lively = true, append(s.lively, m)
	}
	for _, w := range s.waiters {
		w.wake()
	}
}

// look adds the links' events to the kernel's, within their capacity. Links that find no
// room for long go back to the kernel, as their bytes lie unread.
func (s *set) look(w *waiter, events []unix.EpollEvent) []unix.EpollEvent {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.arming && !slices.Contains(s.waiters, w) {
		s.waiters = append(s.waiters, w)
	}
	kernels, kept := events, s.lively[:0]
	for i, m := range s.lively {
		if len(events) == cap(events) {
			s.lively = slices.Concat(s.lively[i:], kept) // the rest go first next time
			return events
		}
		ready, lively, stamp := false, false, uint64(0)
		if m.conn.member.Load() == m {
			ready, lively, stamp = m.conn.look(w)
		}
		if m.listed = lively; lively {
			kept = append(kept, m)
		}
		if !ready || m.event.Events&unix.EPOLLET != 0 && m.reported == stamp {
			continue
		}
		m.reported = stamp
		event := m.event
		event.Events &= readable
		if same := slices.IndexFunc(kernels, func(e unix.EpollEvent) bool { return e.Fd == event.Fd && e.Pad == event.Pad }); same >= 0 {
			kernels[same].Events |= event.Events
		} else {
			events = append(events, event)
		}
	}
	clear(s.lively[len(kept):])
	s.lively = kept
	return events
}

// lookAtList adds the links' events to poll's, and returns how many entries have any.
func lookAtList(w *waiter, list []unix.PollFd) (n int) {
	for i := range list {
		p := &list[i]
		if p.Fd >= 0 && p.Fd < limit && p.Events&readable != 0 {
			if c := conns[p.Fd].Load(); c != nil {
				if w.arming {
					c.addWaiter(w)
				}
				if ready, _, _ := c.look(w); ready {
					p.Revents |= p.Events & readable
				}
			}
		}
		if p.Revents != 0 {
			n++
		}
	}
	return n
}
