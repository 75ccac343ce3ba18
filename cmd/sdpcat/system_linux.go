package main

import (
	"math"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// withFD is f.Fd without its side effect, which is to make f blocking.
func withFD(f syscall.Conn, use func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) }); controlErr != nil {
		return controlErr
	}
	return err
}

func isTerminal(f *os.File) bool {
	return withFD(f, func(fd int) error {
		_, err := unix.IoctlGetTermios(fd, unix.TCGETS)
		return err
	}) == nil
}

// awaitForeground waits while this process is a background job of terminal,
// because reading it then would stop the process. Nothing tells a running job
// that it has come to the foreground, so it has to look.
func awaitForeground(terminal *os.File) {
	_ = withFD(terminal, func(fd int) error {
		for ; ; time.Sleep(200 * time.Millisecond) {
			// An error means that the terminal does not control this process.
			if group, err := unix.IoctlGetUint32(fd, unix.TIOCGPGRP); err != nil || group == 0 || int(group) == unix.Getpgrp() {
				return nil
			}
		}
	})
}

func shutdownWrite(socket *os.File) {
	_ = withFD(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }) // fails if its peer has gone
}

func isListening(socket *os.File) (listening bool) {
	_ = withFD(socket, func(fd int) error {
		n, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		listening = n == 1
		return err
	})
	return listening
}

// reuseAddress is a Control function that lets a socket take a port whose last
// connection is in TIME_WAIT.
func reuseAddress(_, _ string, c syscall.RawConn) error {
	return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
}

func descriptorLimit() int {
	limit := unix.Rlimit{Cur: math.MaxInt32}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // cannot fail
	return int(min(limit.Cur, math.MaxInt32))
}
