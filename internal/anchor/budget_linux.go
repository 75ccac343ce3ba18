package anchor

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A trunk keeps two descriptors at each end, which a later connection may need.
// So a process has one trunk for this many descriptors of its limit, at most.
const descriptorsPerTrunk = 32

// openTrunks counts those of anchored streams, from the start of their handshakes.
var openTrunks atomic.Uint64

// reserveTrunk makes room for a trunk, until releaseTrunk.
func reserveTrunk() error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	if openTrunks.Add(1) > max(limit.Cur/descriptorsPerTrunk, 1) {
		releaseTrunk()
		return errFewDescriptors
	}
	return nil
}

func releaseTrunk() { openTrunks.Add(^uint64(0)) }
