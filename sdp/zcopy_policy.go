package sdp

import (
	"math"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
)

const (
	// A transfer starts at a multiple of alignment, the size of a large PCIe
	// packet. The bytes before that travel in a message.
	alignment = 256

	minThreshold    = 2 * alignment
	forcedThreshold = 32 << 10

	// In auto mode. A transfer costs two round trips, in which a processor copies
	// about the first size. Registering costs about as much as copying does while
	// the bytes fit in a cache, which they seldom do from the second size on.
	cachedThreshold = 256 << 10
	plainThreshold  = 4 << 20

	maxMisses = 8
)

// policy decides which calls go uncopied. Only misses and skip ever change.
type policy struct {
	agreed capabilities
	forced bool
	push   bool // we send by RDMA write, not by the peer's RDMA read

	least         int // no shorter write is considered
	cached, plain int // the thresholds for the two kinds of memory
	most          int // in one transfer

	// In auto mode, offers that come to nothing are tried ever more rarely.
	misses, skip int
}

func directCapabilities(l link.Link, cfg *config.Config) (caps capabilities) {
	d, ok := l.(link.Direct)
	if !ok || cfg.ZeroCopy == config.ZeroCopyOff {
		return 0
	}
	can := d.Abilities()
	if can.Read {
		caps |= capRead
	}
	if can.Revoke {
		caps |= capRevoke
	}
	return caps | capWrite
}

// newDirect returns nil unless the ends have agreed on a kind of zero copy.
func newDirect(l link.Link, agreed capabilities, cfg *config.Config) *direct {
	if agreed&(capRead|capWrite) == 0 {
		return nil
	}
	d := l.(link.Direct)
	can := d.Abilities()
	p := policy{
		agreed: agreed,
		forced: cfg.ZeroCopy != config.ZeroCopyAuto,
		push:   cfg.ZeroCopy == config.ZeroCopyWrite || cfg.ZeroCopy == config.ZeroCopyAuto && agreed&capRead == 0,
		cached: cachedThreshold, plain: plainThreshold,
		most: min(max(can.MaxRegion, minThreshold), maxSpan),
	}
	switch {
	case cfg.ZeroCopyThreshold > 0:
		p.cached = max(cfg.ZeroCopyThreshold, minThreshold)
		p.plain = p.cached
	case p.forced:
		p.cached, p.plain = forcedThreshold, forcedThreshold
	}
	p.least = p.cached
	possible := p.push && agreed&capWrite != 0 || !p.push && agreed&capRead != 0
	if !possible || can.Software && !p.forced && cfg.ZeroCopyThreshold == 0 {
		p.least = math.MaxInt
	}
	return &direct{link: d, policy: p}
}

// largeEnough reports whether b would reach its threshold if it had n bytes.
func (z *direct) largeEnough(b []byte, n int) bool {
	return n >= z.plain || n >= z.cached && z.link.Cached(b)
}

// worthOffering is asked once for each piece of a Write, which has the length
// total. Only the last piece can be shorter than most.
func (z *direct) worthOffering(piece []byte, total int) bool {
	if len(piece) < z.most {
		total = len(piece)
	}
	if !z.largeEnough(piece, total) {
		return false
	}
	if z.skip > 0 {
		z.skip--
		return false
	}
	return true
}

// judge learns from an offer of total bytes, of which moved went uncopied.
func (z *direct) judge(moved, total int) {
	if z.forced || moved >= total/2 {
		z.misses = 0
		return
	}
	z.skip = 1<<z.misses - 1
	z.misses = min(z.misses+1, maxMisses)
}

// worthTaking reports whether a Read should take len(b) bytes of the peer's
// offer uncopied. One that takes it whole leaves the judgement to the peer.
func (z *direct) worthTaking(b []byte) bool {
	return len(b) == z.in.total || len(b) == z.most || z.largeEnough(b, 2*len(b))
}
