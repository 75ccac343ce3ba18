//go:build sdprun

package shm

// Bell is a trunk's direct bell, for a program whose own threads wait on it. No link of
// that process may Sleep.
type Bell struct{ trunk *trunk }

// Bell returns the one that ArmBell asks for.
func (l *Link) Bell() Bell { return Bell{l.trunk} }

// ArmBell asks for one ring with the next message, and reports whether that is a new request.
func (l *Link) ArmBell() bool {
	return l.ours.armed.Load()&armDirect == 0 && l.ours.armed.Or(armDirect)&armDirect == 0
}

// Descriptor is valid while the trunk has a link. Each ring is a new edge on it.
func (b Bell) Descriptor() int { return b.trunk.bell.fd }

// OnEnd has f called once the trunk has ended.
func (b Bell) OnEnd(f func()) { b.trunk.OnEnd(f) }

// Drain makes room for more rings, if that is due after so many requests. It returns how
// many still count, and whether the bell works.
func (b Bell) Drain(requests uint32) (left uint32, works bool) {
	bell := &b.trunk.bell
	if requests < bell.ringsPerDrain {
		return requests, !bell.broken
	}
	for range requests/maxRingsPerDrain + 1 {
		bell.drain()
	}
	return 0, !bell.broken
}
