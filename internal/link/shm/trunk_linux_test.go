package shm

import (
	"bytes"
	"context"
	"errors"
	"io"
	"runtime"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/sdp"
)

// until waits for something that must happen.
func until(t testing.TB, what string, happened func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !happened() {
			return errors.New("still waiting until " + what)
		}
		return nil
	})
}

func (t *trunk) asleep() bool { return t.ours.sleeping.Load() != 0 }

func TestFailedPollIsNoHangUp(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.streams(t)
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: old.Max}))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) }()
	_, err := hungUp(r.dialer.sock.fd)
	require.ErrorIs(t, err, unix.EINVAL)

	data := bytes.Repeat([]byte("whole"), 200_000)
	_, err = c.Write(data) // more than the ring holds, so the doorbell rings
	require.NoError(t, err)
	got := make([]byte, len(data))
	_, err = io.ReadFull(s, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got))

	require.NoError(t, unix.Shutdown(r.dialer.sock.fd, unix.SHUT_RDWR))
	finishes(t, "a Read after a real hang-up", func() { _, err = s.Read(got) })
	require.ErrorIs(t, err, io.EOF)
}

func TestFailedReceiveResetsBothEnds(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.streams(t)
	// The netpoller goes on watching the socket, but its number now leads to a file.
	fd := r.listener.sock.fd
	kept, err := unix.Dup(fd)
	require.NoError(t, err)
	defer unix.Close(kept)
	require.NoError(t, unix.Dup3(memfd(t, 1, 0), fd, unix.O_CLOEXEC))
	r.listener.arms.Store(maxRingsPerDrain)
	r.dialer.sock.ring()

	finishes(t, "Read", func() { _, err = s.Read(make([]byte, 1)) })
	require.ErrorIs(t, err, unix.ECONNRESET)
	require.NoError(t, s.Close())
	finishes(t, "the peer's Read", func() { _, err = c.Read(make([]byte, 1)) })
	require.ErrorIs(t, err, unix.ECONNRESET)
}

func TestBlockedOpenStallsNothingElse(t *testing.T) {
	r := newRig(t, 0)
	entered, release := make(chan struct{}), make(chan struct{})
	r.delays <- func() {
		close(entered)
		<-release
	}
	ctx, cancel := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() {
		_, err := r.dial(ctx)
		failed <- err
	}()
	<-entered
	defer close(release)
	finishes(t, "another connection", func() { checkWorks(t, r) })
	cancel()
	require.ErrorIs(t, <-failed, context.Canceled)
	finishes(t, "a dial after the abandoned one", func() { checkWorks(t, r) })
}

func TestBusyTrunkTakesNewSegments(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.connect(t)
	defer c.link.Close(link.Graceful)
	defer s.link.Close(link.Graceful)
	// Each notification brings the next, so the listener's end can never sleep.
	var stop atomic.Bool
	defer stop.Store(true)
	s.link.Start(notifyFunc(func() {
		if !stop.Load() {
			r.dialer.signal(c.link.slot)
		}
	}))
	r.dialer.signal(c.link.slot)
	for range 2 * slotsPerSegment {
		r.streams(t)
	}
	require.Len(t, *r.listener.blocks.Load(), 3)
}

func TestFailedRingIsRepeated(t *testing.T) {
	a, b := socketPair(t)
	defer unix.Close(b)
	s := newSocket(host.NewUnixConn(a))
	defer s.file.Close()
	unread := 0
	for ; sendRing(a) == 0; unread++ {
	}
	require.Greater(t, unread, int(s.ringsPerDrain))
	s.ring()
	rings := make([]byte, unread)
	n, err := unix.Read(b, rings)
	require.NoError(t, err)
	require.Equal(t, unread, n)
	until(t, "the ring comes", func() bool { n, _ := unix.Read(b, rings); return n == 1 })
}

func TestSmallSocketIsReadBeforeItFills(t *testing.T) {
	a, b := socketPair(t)
	defer unix.Close(b)
	require.NoError(t, unix.SetsockoptInt(a, unix.SOL_SOCKET, unix.SO_SNDBUF, 1))
	s := newSocket(host.NewUnixConn(a))
	defer s.file.Close()
	for range s.ringsPerDrain + 1 {
		require.Zero(t, sendRing(a))
	}
}

func TestEmptyTrunkEnds(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.streams(t)
	require.NoError(t, errors.Join(c.Close(), s.Close()))
	r.letGo()
	awaitFreed(t, r.dialer, r.listener)
}

func TestBlockedWriterIsWokenForABatch(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.connect(t)
	until(t, "the trunk sleeps", r.listener.asleep)
	for b := c.link.Reserve(maxMessage); b != nil; b = c.link.Reserve(maxMessage) {
		c.link.Commit(len(b), false)
	}
	c.link.Nudge()
	require.True(t, c.link.Arm(link.Room))
	released := 0
	for ; c.link.ours.armed.Load()&armRoom != 0; released++ {
		require.Equal(t, link.PeerWaiting, s.link.Pressure())
		_, err := s.link.Next()
		require.NoError(t, err)
		s.link.Release(1)
	}
	require.Equal(t, 5, released)
	require.Equal(t, link.Relaxed, s.link.Pressure())
	c.link.Close(link.Graceful)
	s.link.Close(link.Graceful)
}

func TestLanesSpreadTheReadySet(t *testing.T) {
	const lanes, segments = 4, 6
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4 * lanes))
	r := newRig(t, 0)
	var clients, servers []*sdp.Conn
	for range segments * slotsPerSegment {
		c, s := r.streams(t)
		clients, servers = append(clients, c), append(servers, s)
		go func() { _, _ = io.Copy(s, s) }()
	}
	for range 3 {
		for _, c := range clients {
			finishes(t, "an echo", func() {
				_, _ = c.Write([]byte{1})
				_, _ = c.Read(make([]byte, 1))
			})
		}
	}
	require.EqualValues(t, 3, servers[len(servers)-1].Counters().BytesReceived)
	for _, end := range []*trunk{&r.dialer.trunk, &r.listener.trunk} {
		require.Len(t, *end.lanes.Load(), lanes)
		lines := map[uintptr]bool{}
		for _, b := range *end.blocks.Load() {
			lines[uintptr(unsafe.Pointer(b.peerReady))/lineSize] = true
		}
		require.Len(t, lines, lanes)
	}
}
