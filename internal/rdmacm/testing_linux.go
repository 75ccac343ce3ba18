package rdmacm

import (
	"fmt"
	"maps"
	"slices"
)

// The tests of the data path need these, and cannot reach this package's own.

// Leftover returns an error if any endpoint is open besides the listeners and
// the devices' sentinels.
func Leftover() error {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	manager.mu.Lock()
	defer manager.mu.Unlock()
	for _, e := range manager.endpoints {
		if d := e.device.Load(); e.listener == nil && (d == nil || d.sentinel != e) {
			return fmt.Errorf("an endpoint at %v", e.route.Local)
		}
	}
	return nil
}

// OpenDevices lists the devices that are open.
func OpenDevices() []*Device {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	return slices.Collect(maps.Values(devices.open))
}

// HoldEvents fetches no event while f runs.
func HoldEvents(f func()) {
	manager.mu.Lock()
	defer manager.mu.Unlock()
	f()
}
