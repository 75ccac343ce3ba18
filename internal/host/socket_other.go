//go:build !linux

package host

import (
	"errors"
	"os"
	"syscall"
)

// TCPOffsets fails: it needs Linux.
func TCPOffsets(syscall.RawConn, bool) (Offsets, error) { return Offsets{}, errors.ErrUnsupported }

// Linger returns -1.
func Linger(syscall.RawConn) int { return -1 }

// Steered returns false.
func Steered(syscall.RawConn) bool { return false }

// Readable returns false.
func Readable(syscall.RawConn) bool { return false }

// NonBlockingFile returns f.
func NonBlockingFile(f *os.File) (*os.File, error) { return f, nil }
