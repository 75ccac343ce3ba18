//go:build !linux

package bench

import (
	"errors"
	"syscall"
	"time"
)

func peerAttr() *syscall.SysProcAttr { return nil }

// CPUTime needs Linux.
func CPUTime(int) (time.Duration, error) { return 0, errors.ErrUnsupported }
