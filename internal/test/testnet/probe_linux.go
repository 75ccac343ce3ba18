package testnet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// Probe asks whether an idle connection is open, as the pools of database
// drivers do: with a read of its descriptor that does not wait.
func Probe(c net.Conn) (err error) {
	raw, err := c.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	var n int
	if failed := raw.Read(func(fd uintptr) bool {
		n, err = syscall.Read(int(fd), make([]byte, 1))
		return true
	}); failed != nil {
		return failed
	}
	switch {
	case errors.Is(err, syscall.EAGAIN):
		return nil
	case err != nil:
		return err
	case n == 0:
		return io.EOF
	}
	return errors.New("the probe read a byte")
}

// AwaitHangUp waits until [Probe] finds that c's peer has closed.
func AwaitHangUp(t testing.TB, c net.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if err := Probe(c); !errors.Is(err, io.EOF) {
			return fmt.Errorf("the probe of a closed connection gives %s", fmt.Sprint(err))
		}
		return nil
	})
}
