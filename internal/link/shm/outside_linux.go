//go:build sdprun

package shm

// Bell is a trunk's direct bell, for a program whose own threads wait on it. No link of
// that process may Sleep.
type Bell struct{ trunk *trunk }

// Bell returns the one that ArmBell asks for.
func (l *Link) Bell() Bell { return Bell{l.trunk} }

// ArmBell asks for the bell with the next message.
func (l *Link) ArmBell() {
	if l.ours.armed.Load()&armDirect == 0 {
		l.ours.armed.Or(armDirect)
	}
}

// Descriptor is valid while the trunk has a link. Each ring is a new edge on it.
func (b Bell) Descriptor() int { return b.trunk.bell.fd }

// OnEnd has f called once the trunk has ended.
func (b Bell) OnEnd(f func()) { b.trunk.OnEnd(f) }

// Expect allows one ring for all links, and reports whether the bell works. It drops old
// rings, so it must come before the look at any of them. Calls must not overlap.
func (b Bell) Expect() bool {
	bell := &b.trunk.bell
	if muffled := &b.trunk.ours.muffled; muffled.Load() != ringOnce {
		if bell.sleeps++; bell.sleeps%bell.ringsPerDrain == 0 {
			bell.drain()
		}
		muffled.Store(ringOnce)
	}
	return !bell.broken
}
