package rdmacm

import (
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

var devices struct {
	mu   sync.Mutex // also guards each device's refs and sentinel
	open map[verbs.Context]*Device
}

// Device is a device that librdmacm has opened for us.
type Device struct {
	Context verbs.Context
	Attr    verbs.DeviceAttr

	refs int // endpoints, and callers of Retain

	sentinel verbs.ID
	removed  atomic.Bool
}

// acquireDevice returns the device of a bound ID. The caller must release it.
func acquireDevice(route verbs.Route) (*Device, error) {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	d := devices.open[route.Context]
	if d == nil {
		attr, err := route.Context.Query()
		if err != nil {
			return nil, Explain("ibv_query_device", err)
		}
		d = &Device{Context: route.Context, Attr: attr}
	}
	if d.removed.Load() {
		return nil, &config.Unavailable{Cause: d.Attr.Name + " is going away", Err: ErrRemoved}
	}
	d.postSentinel(route.Local.Addr())
	if devices.open == nil {
		devices.open = map[verbs.Context]*Device{}
	}
	devices.open[d.Context] = d
	d.refs++
	return d, nil
}

// Retain keeps the device open until the matching Release.
func (d *Device) Retain() {
	devices.mu.Lock()
	d.refs++
	devices.mu.Unlock()
}

// Release undoes one Retain.
func (d *Device) Release() {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	d.refs--
	d.closeIfUnused()
}

// closeIfUnused is called under devices.mu.
func (d *Device) closeIfUnused() {
	// With no sentinel, nothing keeps the context valid after the last ID.
	if d.refs > 0 || d.sentinel != 0 && !d.removed.Load() {
		return
	}
	if devices.open[d.Context] == d {
		delete(devices.open, d.Context)
	}
	if d.sentinel != 0 {
		// librdmacm never closes the host's last device, so we do behind its back.
		command, async := d.Context.FDs()
		disable(async)
		disable(command)
		_ = d.sentinel.Destroy() // the library frees it even if the kernel already has
		d.sentinel = 0
	}
}

// Removed reports whether the device is going. The kernel waits until everything
// that was made on it has been freed.
func (d *Device) Removed() bool { return d.removed.Load() }
