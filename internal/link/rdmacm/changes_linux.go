package rdmacm

import (
	"bytes"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// subscription tells the listeners of one scope of the kernel's news about adapters
// and addresses. It lasts only while one of them wants to know.
type subscription struct {
	listeners           map[*Listener]struct{}
	adapters, addresses *Watcher
}

var changes = struct {
	mu sync.Mutex // comes after a listener's
	of map[Scope]*subscription
}{of: map[Scope]*subscription{}}

// subscribe reports whether l will hear of every change. Addresses are watched
// only on request, since most hosts have no adapter for them to matter to.
func subscribe(l *Listener, addresses bool) bool {
	changes.mu.Lock()
	defer changes.mu.Unlock()
	c := changes.of[l.scope]
	if c == nil {
		c = &subscription{listeners: map[*Listener]struct{}{}}
		changes.of[l.scope] = c
	}
	c.listeners[l] = struct{}{}
	if c.adapters == nil {
		const kernelEvents = 1
		c.adapters = c.watch(unix.NETLINK_KOBJECT_UEVENT, kernelEvents, func(event []byte) bool {
			return bytes.Contains(event, []byte("infiniband")) || bytes.Contains(event, []byte("rdma"))
		})
	}
	if addresses && c.addresses == nil {
		const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
		c.addresses = c.watch(unix.NETLINK_ROUTE, groups, func([]byte) bool { return true })
	}
	return c.adapters != nil && (!addresses || c.addresses != nil)
}

func unsubscribe(l *Listener) {
	var unwanted [2]*Watcher
	changes.mu.Lock()
	if c := changes.of[l.scope]; c != nil {
		if delete(c.listeners, l); len(c.listeners) == 0 {
			unwanted = [...]*Watcher{c.adapters, c.addresses}
			delete(changes.of, l.scope)
		}
	}
	changes.mu.Unlock()
	for _, w := range unwanted {
		if w != nil {
			w.Stop()
		}
	}
}

// watch returns nil if it cannot. A message only prompts a look at the
// host, so it does not matter who sent it.
func (c *subscription) watch(protocol int, groups uint32, matters func(message []byte) bool) *Watcher {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil
	}
	if unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}) != nil {
		unix.Close(fd)
		return nil
	}
	message := make([]byte, 512) // an event's path and subsystem come first
	return watchOwn(fd, func() {
		changed := false
		for {
			n, err := unix.Read(fd, message)
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				break
			}
			changed = changed || err != nil || matters(message[:n])
		}
		if changed {
			c.announce()
		}
	})
}

func (c *subscription) announce() {
	lastSurvey.Store(nil)
	manager.verdict.Store(nil)
	changes.mu.Lock()
	defer changes.mu.Unlock()
	for l := range c.listeners {
		l.changed()
	}
}
