//go:build !linux

package physreg

import "github.com/sdpnet/sdpnet/internal/verbs"

// Limit returns how many bytes the process may pin, which off Linux is none.
func Limit() int64 { return 0 }

func mapPages(int) ([]byte, error) { return nil, verbs.ErrNotBuilt }

func unmapPages([]byte) {}

func mayMap(int) bool { return true }
