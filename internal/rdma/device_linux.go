package rdma

import (
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// workspaceLinger is how long a workspace outlives its last link.
const workspaceLinger = time.Second

var devices struct {
	mu   sync.Mutex // also guards each device's refs and sentinel
	open map[verbs.Context]*device
}

// device is a device that librdmacm has opened for us.
type device struct {
	ctx  verbs.Context
	attr verbs.DeviceAttr

	refs int // endpoints, and the workspace

	// librdmacm keeps a device open for the life of the process, and a device
	// that is open cannot be deleted. So an ID stays bound to it, to hear of its
	// removal even when we have no other.
	sentinel *Endpoint
	removed  atomic.Bool

	mu    sync.Mutex
	work  *workspace
	users int // of work
	idle  *time.Timer
}

// acquireDevice returns the device of a bound ID. The caller must release it.
func acquireDevice(route verbs.Route) (*device, error) {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	d := devices.open[route.Context]
	if d == nil {
		attr, err := route.Context.Query()
		if err != nil {
			return nil, explain("ibv_query_device", err)
		}
		d = &device{ctx: route.Context, attr: attr}
	}
	if d.removed.Load() {
		return nil, &setup.Unavailable{Cause: d.attr.Name + " is going away", Err: errRemoved}
	}
	if d.sentinel == nil {
		d.postSentinel(route.Local.Addr())
	}
	if devices.open == nil {
		devices.open = map[verbs.Context]*device{}
	}
	devices.open[d.ctx] = d
	d.refs++
	return d, nil
}

// postSentinel does its best. The next endpoint tries again if it fails.
func (d *device) postSentinel(addr netip.Addr) {
	e, err := newEndpoint(verbs.SpaceUDP, nil) // so that it takes no listener's port
	if err != nil {
		return
	}
	if !addr.IsValid() || e.id.Bind(netip.AddrPortFrom(addr, 0)) != nil || e.id.Route().Context != d.ctx {
		e.destroy()
		return
	}
	e.device.Store(d)
	d.sentinel = e
}

func (d *device) retain() {
	devices.mu.Lock()
	d.refs++
	devices.mu.Unlock()
}

func (d *device) release() {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	// With no sentinel, nothing keeps the context valid after the last ID.
	if d.refs--; d.refs > 0 || d.sentinel != nil && !d.removed.Load() {
		return
	}
	if devices.open[d.ctx] == d {
		delete(devices.open, d.ctx)
	}
	if d.sentinel != nil {
		d.letGo()
		d.sentinel.destroy()
		d.sentinel = nil
	}
}

// letGo closes the device behind librdmacm's back, which never does so for the
// host's last one. Its descriptors stay taken, so its own close harms nothing.
func (d *device) letGo() {
	null, err := os.OpenFile(os.DevNull, os.O_RDONLY, 0)
	if err != nil {
		return
	}
	defer null.Close()
	command, async := d.ctx.FDs()
	for _, fd := range []int{async, command} {
		_ = unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC)
	}
}

// remove makes every link let go of the device. It does not block.
func (d *device) remove() {
	if d.removed.Swap(true) {
		return
	}
	go func() {
		d.retain()
		defer d.release()
		d.mu.Lock()
		w := d.work
		d.mu.Unlock()
		if w != nil {
			w.evictAll(errRemoved)
		}
		d.closeIfIdle()
	}()
}

// enter returns the workspace, which stays until the matching leave.
func (d *device) enter() (*workspace, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.work == nil {
		w, err := newWorkspace(d)
		if err != nil {
			return nil, err
		}
		d.work = w
		d.retain()
	}
	d.users++
	return d.work, nil
}

func (d *device) leave() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.users--; d.users > 0 {
		return
	}
	delay := workspaceLinger
	if d.removed.Load() {
		delay = 0
	}
	if d.idle == nil {
		d.idle = time.AfterFunc(delay, d.closeIfIdle)
	} else {
		d.idle.Reset(delay)
	}
}

func (d *device) closeIfIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.users == 0 && d.work != nil {
		d.work.close()
		d.work = nil
		d.release()
	}
}
