//go:build linux

package parity

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// onHandovers runs f on package net's listener and on ours, each with an heir
// that shares its socket.
func onHandovers(t *testing.T, f func(t *testing.T, open func() (old sdpnet.Listener, heir net.Listener))) {
	for name, listen := range map[string]func(string, string) (net.Listener, error){"net": net.Listen, "sdpnet": sdpnet.Listen} {
		t.Run(name, func(t *testing.T) {
			f(t, func() (sdpnet.Listener, net.Listener) {
				l, err := listen("tcp", "127.0.0.1:0")
				require.NoError(t, err)
				t.Cleanup(func() { l.Close() })
				file, err := l.(sdpnet.Listener).File()
				require.NoError(t, err)
				defer file.Close()
				heir, err := net.FileListener(file)
				require.NoError(t, err)
				t.Cleanup(func() { heir.Close() })
				return l.(sdpnet.Listener), heir
			})
		})
	}
}

func TestListenerThatStoppedAcceptingLeavesClientsToItsHeir(t *testing.T) {
	stops := map[string]func(*testing.T, sdpnet.Listener){
		"after a connection": func(t *testing.T, l sdpnet.Listener) {
			works(t, testnet.Dial(t, "tcp", l.Addr().String()), testnet.Accept(t, l))
		},
		"by a deadline": func(t *testing.T, l sdpnet.Listener) {
			accept := testnet.Go(func() error { _, err := l.Accept(); return err }).Blocked(t)
			require.NoError(t, l.SetDeadline(time.Now()))
			require.ErrorIs(t, accept.Wait(t), os.ErrDeadlineExceeded)
		},
	}
	for name, stop := range stops {
		t.Run(name, func(t *testing.T) {
			onHandovers(t, func(t *testing.T, open func() (sdpnet.Listener, net.Listener)) {
				old, heir := open()
				stop(t, old)
				c := testnet.Dial(t, "tcp", old.Addr().String())
				time.Sleep(20 * time.Millisecond) // room for old to take it wrongly
				require.NoError(t, old.Close())
				works(t, c, testnet.Accept(t, heir))
			})
		})
	}
}

// os/exec and net.FileListener call Fd. If that made the shared socket blocking,
// the listener's own accept could hold up Close until the next client.
func TestFileLeavesTheSocketNonBlocking(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		file, err := testnet.Listen(t, network).File()
		require.NoError(t, err)
		defer file.Close()
		status, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
		require.NoError(t, err)
		require.NotZero(t, status&unix.O_NONBLOCK)
		flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFD, 0)
		require.NoError(t, err)
		require.Equal(t, unix.FD_CLOEXEC, flags)
	})
}

func TestCloseDuringAcceptLosesNoClient(t *testing.T) {
	onHandovers(t, func(t *testing.T, open func() (sdpnet.Listener, net.Listener)) {
		for i := range 100 {
			old, heir := open()
			var served net.Conn
			accept := testnet.Go(func() (err error) { served, err = old.Accept(); return err })
			time.Sleep(200 * time.Microsecond)
			c := testnet.Dial(t, "tcp", old.Addr().String())
			for start := time.Now(); time.Since(start) < time.Duration(i)*time.Microsecond; {
			}
			require.NoError(t, old.Close())
			if accept.Wait(t) != nil {
				served = testnet.Accept(t, heir)
			}
			works(t, c, served)
			served.Close()
			c.Close()
			heir.Close()
		}
	})
}
