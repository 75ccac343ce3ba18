//go:build !linux

package main

import (
	"math"
	"net"
	"os"
	"syscall"
)

// isTerminal takes any character device but the null device for a terminal.
func isTerminal(f *os.File) bool {
	info, err := f.Stat()
	null, _ := os.Stat(os.DevNull)
	return err == nil && info.Mode()&os.ModeCharDevice != 0 && !os.SameFile(info, null)
}

func awaitForeground(*os.File) {}

func shutdownWrite(socket *os.File) {
	if c, err := asStream(net.FileConn(socket)); err == nil {
		_ = c.CloseWrite() // fails if its peer has gone
		c.Close()
	}
}

// isListening leaves it to Accept to find out.
func isListening(*os.File) bool { return true }

var reuseAddress func(network, address string, c syscall.RawConn) error

func descriptorLimit() int { return math.MaxInt32 }
