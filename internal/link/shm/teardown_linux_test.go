package shm

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link"
)

// finishes fails the test if f hangs.
func finishes(t *testing.T, what string, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-done:
	case <-time.After(20 * time.Second):
		t.Fatal(what + " hangs")
	}
}

// The poller may be held up between finding a link and notifying it, for as long
// as it takes the slot to get its next connection.
func TestLateNotifyLeavesTheSlotsNextLinkArmed(t *testing.T) {
	r := newRig(t, 0)
	old, oldPeer := r.connect(t)
	old.link.Close(link.Graceful)
	oldPeer.link.Close(link.Graceful)
	c, s := r.connect(t)
	defer c.link.Close(link.Graceful)
	defer s.link.Close(link.Graceful)
	require.Same(t, old.link.slot, c.link.slot)

	// Keep the real poller out, so that only the late call notifies.
	(*r.dialer.lanes.Load())[0].entry.Close()
	c.link.Start(notifyFunc(func() { c.link.Arm(link.Message) }))
	require.True(t, c.link.Arm(link.Message))
	old.link.notify()
	require.NotZero(t, c.link.ours.armed.Load()&armMessage)
}

// sendLingering sends on sock the only descriptor of a loopback connection whose
// last close blocks until the test ends.
func sendLingering(t *testing.T, sock int) {
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() }) // resets the connection
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	require.NoError(t, unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: l.Addr().(*net.TCPAddr).Port}))
	for data := make([]byte, 64<<10); err == nil; {
		err = unix.Send(fd, data, unix.MSG_DONTWAIT)
	}
	require.ErrorIs(t, err, unix.EAGAIN)
	require.NoError(t, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 60}))
	require.NoError(t, send(sock, []byte{tokenRing}, fd))
}

func TestLingeringDescriptorHoldsUpNoCall(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.connect(t)
	sendLingering(t, r.dialer.bell.fd)
	finishes(t, "draining the bell", r.listener.bell.drain)
	require.False(t, s.link.PrepareSleep(link.Message))

	c.link.Close(link.Graceful)
	r.letGo()
	r.dialer.Retire()
	ended := make(chan struct{})
	r.listener.OnEnd(func() { close(ended) })
	finishes(t, "the trunk's end", func() { <-ended })
	finishes(t, "Close", func() { s.link.Close(link.Graceful) })
	finishes(t, "Retire", r.listener.Retire)
}
