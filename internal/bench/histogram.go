package bench

import (
	"math"
	"math/bits"
	"time"
)

// precision is how many bits of a duration are kept below its leading one.
const precision = 7

// Histogram counts durations to within 0.4%, in constant memory. The zero
// value is empty.
type Histogram struct {
	buckets [(64 - precision) << precision]uint64
	count   uint64
	sum     time.Duration
}

// Add counts d. Anything below a nanosecond counts as one.
func (h *Histogram) Add(d time.Duration) {
	v := uint64(max(d, 1))
	shift := max(bits.Len64(v)-precision-1, 0)
	h.buckets[shift<<precision+int(v>>shift)]++
	h.count++
	h.sum += d
}

func (h *Histogram) merge(other *Histogram) {
	for i := range h.buckets {
		h.buckets[i] += other.buckets[i]
	}
	h.count += other.count
	h.sum += other.sum
}

// Count returns how many durations were added.
func (h *Histogram) Count() uint64 { return h.count }

// Mean returns the mean duration, or zero if there are none.
func (h *Histogram) Mean() time.Duration { return h.sum / time.Duration(max(h.count, 1)) }

// Quantile returns the least duration that a share q of all do not exceed, or
// zero if there are none.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := max(uint64(math.Ceil(q*float64(h.count))), 1)
	var seen uint64
	for i := range h.buckets {
		if seen += h.buckets[i]; seen >= rank {
			shift := max(i>>precision-1, 0)
			return time.Duration(i-shift<<precision)<<shift + time.Duration(1)<<shift/2
		}
	}
	return 0
}
