package rdmacm

import (
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/setup"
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

	// librdmacm keeps a device open for the life of the process, and a device
	// that is open cannot be deleted. So an ID stays bound to it, to hear of its
	// removal even when we have no other.
	sentinel  *Endpoint
	removed   atomic.Bool
	onRemoval atomic.Pointer[func()]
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
		return nil, &setup.Unavailable{Cause: d.Attr.Name + " is going away", Err: ErrRemoved}
	}
	if d.sentinel == nil {
		d.postSentinel(route.Local.Addr())
	}
	if devices.open == nil {
		devices.open = map[verbs.Context]*Device{}
	}
	devices.open[d.Context] = d
	d.refs++
	return d, nil
}

// postSentinel does its best. The next endpoint tries again if it fails.
func (d *Device) postSentinel(addr netip.Addr) {
	e, err := newEndpoint(verbs.SpaceUDP, new(setup.Config), nil) // so that it takes no listener's port
	if err != nil {
		return
	}
	if !addr.IsValid() || e.id.Bind(netip.AddrPortFrom(addr, 0)) != nil || e.id.Route().Context != d.Context {
		e.destroy()
		return
	}
	e.device.Store(d)
	d.sentinel = e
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
	// With no sentinel, nothing keeps the context valid after the last ID.
	if d.refs--; d.refs > 0 || d.sentinel != nil && !d.removed.Load() {
		return
	}
	if devices.open[d.Context] == d {
		delete(devices.open, d.Context)
	}
	if d.sentinel != nil {
		d.letGo()
		d.sentinel.destroy()
		d.sentinel = nil
	}
}

// letGo closes the device behind librdmacm's back, which never does so for the
// host's last one. Its descriptors stay taken, so its own close harms nothing.
func (d *Device) letGo() {
	null, err := os.OpenFile(os.DevNull, os.O_RDONLY, 0)
	if err != nil {
		return
	}
	defer null.Close()
	command, async := d.Context.FDs()
	for _, fd := range []int{async, command} {
		_ = unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC)
	}
}

// Removed reports whether the device is going. The kernel waits until everything
// that was made on it has been freed.
func (d *Device) Removed() bool { return d.removed.Load() }

// OnRemoval names the one function that is called, on a goroutine of its own,
// when the device is removed. Nil names none.
func (d *Device) OnRemoval(f func()) { d.onRemoval.Store(&f) }

// remove does not block.
func (d *Device) remove() {
	if d.removed.Swap(true) {
		return
	}
	go func() {
		d.Retain()
		defer d.Release()
		if f := d.onRemoval.Load(); f != nil && *f != nil {
			(*f)()
		}
	}()
}
