//go:build !amd64 && !arm64

package cpu

// Pause tells the processor that the caller is in a spin loop.
func Pause() {}

// PrefetchWrite starts to fetch, for writing, the two cache lines at p.
func PrefetchWrite(*byte) {}

// PrefetchRead starts to fetch the two cache lines at p.
func PrefetchRead(*byte) {}
