package rdmacm

import (
	"errors"
	"maps"
	"slices"
)

// The tests of the data path need these, and cannot reach this package's own.

// Leftover returns an error if any endpoint is open besides the listeners.
func Leftover() error {
	manager.mu.Lock()
	defer manager.mu.Unlock()
	for _, c := range manager.channels {
		for _, e := range c.endpoints {
			if e.listener == nil {
				return errors.New("an endpoint is open")
			}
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
