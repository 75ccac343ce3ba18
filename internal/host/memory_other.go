//go:build !linux

package host

import "math"

// Memory is what limits this process's memory.
type Memory struct{ Bytes int64 }

// MemoryLimits reports no limit: off Linux there are no links that would ask.
func MemoryLimits() Memory { return Memory{Bytes: math.MaxInt64} }
