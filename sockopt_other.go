//go:build !linux

package sdpnet

import "syscall"

func steered(syscall.RawConn) bool { return false }
func v6only(syscall.RawConn) bool  { return false }
