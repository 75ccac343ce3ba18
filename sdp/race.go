//go:build race

package sdp

import "sync/atomic"

// ioSync tells the race detector, which does not see into mapped memory, that a
// Write happens before the Read that receives it.
var ioSync atomic.Uint32

func raceRelease() { ioSync.Add(1) }
func raceAcquire() { ioSync.Load() }
