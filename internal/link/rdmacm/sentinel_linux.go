package rdmacm

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// librdmacm keeps a device open for the life of the process, and deleting a device
// waits until nobody has it open. So an ID, the sentinel, stays bound to each device,
// to hear of its removal when we have no other. No goroutine waits for that.
var sentinels struct {
	channel verbs.EventChannel
	fd      int
	watched bool // under devices.mu
}

// postSentinel does its best, and the next endpoint tries again if it fails. The
// caller holds devices.mu.
func (d *Device) postSentinel(addr netip.Addr) {
	sentinels.watched = sentinels.watched || verbs.OnReadable(sentinels.fd, serveSentinels) == nil
	if d.sentinel != 0 || !addr.IsValid() {
		return
	}
	id, err := sentinels.channel.CreateID(verbs.SpaceUDP) // so that it takes no listener's port
	if err != nil {
		return
	}
	if id.Bind(netip.AddrPortFrom(addr, 0)) != nil || id.Route().Context != d.Context {
		_ = id.Destroy()
		return
	}
	d.sentinel = id
}

func serveSentinels() {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	event, err := sentinels.channel.NextEvent()
	deaf := errors.Is(err, syscall.EACCES)
	if deaf {
		refused.Store(true)
		disable(sentinels.fd)
	}
	for _, d := range devices.open {
		if deaf || event.Type == verbs.DeviceRemoval && event.ID == d.sentinel {
			d.removed.Store(true)
			d.closeIfUnused()
		}
	}
	sentinels.watched = deaf || verbs.OnReadable(sentinels.fd, serveSentinels) == nil
}
