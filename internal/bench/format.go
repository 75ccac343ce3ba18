package bench

import (
	"math"
	"strconv"
)

// Unit says what a figure measures.
type Unit string

// The units of figures.
const (
	Nanoseconds    Unit = "ns"
	PerSecond      Unit = "1/s"
	BytesPerSecond Unit = "B/s"
	Bytes          Unit = "B"
)

// Format writes v to three digits, with its unit.
func (u Unit) Format(v float64) string {
	var names []string
	switch u {
	case Nanoseconds:
		names = []string{" ns", " µs", " ms", " s"}
	case PerSecond:
		names = []string{"/s", " k/s", " M/s", " G/s"}
	case BytesPerSecond:
		names = []string{" B/s", " kB/s", " MB/s", " GB/s"}
	case Bytes:
		if v < 1000 {
			return strconv.Itoa(int(v)) + " B"
		}
		names = []string{" B", " kB", " MB", " GB", " TB"}
	default:
		names = []string{" " + string(u)}
	}
	for len(names) > 1 && v >= 999.5 {
		v, names = v/1000, names[1:]
	}
	return threeDigits(v) + names[0]
}

// Speedup returns how many times better the figures of a are than those of b,
// as the median over rounds.
func (u Unit) Speedup(a, b []float64) (float64, error) {
	if u == Nanoseconds {
		return MedianRatio(b, a)
	}
	return MedianRatio(a, b)
}

// FormatRatio writes a ratio such as "12.3x".
func FormatRatio(r float64) string { return threeDigits(r) + "x" }

func threeDigits(v float64) string {
	decimals := 2
	switch a := math.Abs(v); {
	case a >= 99.95:
		decimals = 0
	case a >= 9.995:
		decimals = 1
	case a > 0 && a < 0.0995:
		decimals = 3
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}
