package bench

import (
	"errors"
	"slices"
)

// Median returns the median of values, which must not be empty.
func Median(values []float64) float64 {
	s := slices.Sorted(slices.Values(values))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}

// MedianRatio returns the median of a[i]/b[i]. Pairing the figures of one round
// cancels what the machine's state did to both.
func MedianRatio(a, b []float64) (float64, error) {
	if len(a) == 0 || len(a) != len(b) || slices.Min(b) <= 0 {
		return 0, errors.New("no pairs of positive figures to compare")
	}
	ratios := make([]float64, len(a))
	for i := range a {
		ratios[i] = a[i] / b[i]
	}
	return Median(ratios), nil
}
