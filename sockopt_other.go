//go:build !linux

package sdpnet

import (
	"os"
	"syscall"
)

func steered(syscall.RawConn) bool { return false }
func v6only(syscall.RawConn) bool  { return false }

func keepNonBlocking(f *os.File) (*os.File, error) { return f, nil }
