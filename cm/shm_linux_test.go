package cm

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

var shmConfig = &config.Config{Log: slog.New(slog.DiscardHandler)}

// listenDirect serves a socket's port over shared memory.
func listenDirect(t *testing.T, socket syscall.RawConn) (*shmListener, error) {
	bound, err := host.BoundOf(socket)
	require.NoError(t, err)
	l, err := listenSHM(host.NamespaceOf(socket), bound, shmConfig, newDirectQueue())
	server, _ := l.(*shmListener)
	return server, err
}

func newDirectQueue() *Queue {
	q := NewQueue()
	q.DirectOnly = true
	return q
}

// abortNext resets the next direct connection in a queue.
func abortNext(t *testing.T, q *Queue) {
	item, err := q.Next()
	require.NoError(t, err)
	item.Direct.Stream.Abort()
}

func listenLoopback(t *testing.T) (syscall.RawConn, netip.AddrPort) {
	l, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	raw, err := l.SyscallConn()
	require.NoError(t, err)
	a := l.Addr().(*net.TCPAddr).AddrPort()
	return raw, netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}

func TestAdmitRoute(t *testing.T) {
	here, _ := threadNamespace()
	for _, c := range []struct {
		bound               string
		v6only              bool
		source, destination string
		want                bool
	}{
		{"127.0.0.1", false, "127.0.0.1", "127.0.0.1", true},
		{"127.0.0.1", false, "127.0.0.9", "127.0.0.1", true},
		{"127.0.0.1", false, "127.0.0.1", "127.0.0.2", false},
		{"127.0.0.1", false, "203.0.113.9", "127.0.0.1", false},
		{"127.0.0.1", false, "0.0.0.0", "127.0.0.1", false},
		{"127.0.0.1", false, "::1", "127.0.0.1", false},
		{"0.0.0.0", false, "127.0.0.1", "127.0.0.2", true},
		{"0.0.0.0", false, "127.0.0.1", "0.0.0.0", false},
		{"0.0.0.0", false, "127.0.0.1", "203.0.113.9", false},
		{"0.0.0.0", false, "::1", "::1", false},
		{"::", false, "127.0.0.1", "127.0.0.1", true},
		{"::", true, "127.0.0.1", "127.0.0.1", false},
		{"::", true, "::1", "::1", true},
		{"::", true, "::", "::1", false},
		{"203.0.113.9", false, "127.0.0.1", "203.0.113.9", false}, // IP_FREEBIND
	} {
		l := &shmListener{shmServer: &shmServer{cfg: shmConfig}, netns: here}
		l.bound = host.Bound{Addr: netip.AddrPortFrom(netip.MustParseAddr(c.bound), 80), V6Only: c.v6only}
		_, refusal := l.admitRoute(0, shm.Route{Source: netip.MustParseAddr(c.source), Destination: netip.MustParseAddr(c.destination)})
		require.Equal(t, c.want, refusal == 0, "%+v", c)
	}
}

func TestListenerOfAnotherNamespaceTakesNoAddressOfOurs(t *testing.T) {
	network, ip := testenv.NewNetwork(t), netip.MustParseAddr("192.0.2.1")
	network.Run("ip -batch -", "address add %s dev lo", ip)
	network.Inside(func() {
		here, _ := threadNamespace()
		require.True(t, (&shmListener{netns: here}).isLocal(ip))
		require.False(t, (&shmListener{netns: namespace{1}}).isLocal(ip))
	})
}

func TestSocketOfAnotherNamespaceGetsNoRendezvous(t *testing.T) {
	raw, _ := listenLoopback(t)
	var err error
	require.NoError(t, raw.Control(func(fd uintptr) { _, err = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE) }))
	if err != nil {
		testenv.Missing(t, "needs SO_NETNS_COOKIE, from Linux 5.14")
	}
	cfg, err := config.Default()
	require.NoError(t, err)
	var why *config.Misses
	testenv.NewNetwork(t).Inside(func() { _, why = Listen(ListenConfig{Settings: cfg, Socket: raw, Queue: NewQueue(), NoTCP: true}) })
	require.ErrorIs(t, why[config.SHM], errForeignSocket)
}

func trunksTo(remote netip.AddrPort) (n int) {
	trunks.Lock()
	defer trunks.Unlock()
	for key := range trunks.to {
		if key.remote == remote {
			n++
		}
	}
	return n
}

func TestDialsShareOneTrunkWhichIsThenForgotten(t *testing.T) {
	const dials = 20
	raw, addr := listenLoopback(t)
	l, err := listenDirect(t, raw)
	require.NoError(t, err)
	defer func() { _ = l.Close() }()
	var wg sync.WaitGroup
	var conns [dials]Conn
	var errs [dials]error
	for i := range dials {
		wg.Go(func() { conns[i], errs[i] = DialSHM(t.Context(), netip.AddrPort{}, addr, shmConfig) })
	}
	wg.Wait()
	require.NoError(t, errors.Join(errs[:]...))
	require.Eventually(t, func() bool {
		l.guests.mu.Lock()
		defer l.guests.mu.Unlock()
		return len(l.guests.all) == 1
	}, time.Minute, time.Millisecond)

	require.NoError(t, l.Close())
	for _, c := range conns {
		c.Stream.Abort()
		abortNext(t, l.queue)
	}
	require.Eventually(t, func() bool { return trunksTo(addr) == 0 }, time.Minute, time.Millisecond)
	unused := newPortPool(addr.Port()).spare
	require.Eventually(t, func() bool {
		l.ports.mu.Lock()
		defer l.ports.mu.Unlock()
		return l.ports.spare == unused
	}, time.Minute, time.Millisecond)
}

func TestDialOutlastsTheHastyDialThatBeganItsTrunk(t *testing.T) {
	raw, addr := listenLoopback(t)
	bound, err := host.BoundOf(raw)
	require.NoError(t, err)
	name, err := host.Here.ListenUnix(shm.RendezvousName(bound.Inode))
	require.NoError(t, err)
	l := &shmListener{shmServer: newSHMServer(shmConfig, newDirectQueue()), bound: bound, ports: newPortPool(addr.Port()), name: name}
	l.admit = l.admitRoute

	// The listener does not answer until the hasty dial has given up.
	hasty := make(chan error, 1)
	go func() {
		cfg := &config.Config{Log: shmConfig.Log, Fallback: true, HandshakeTimeout: 100 * time.Millisecond}
		_, err := DialSHM(context.Background(), netip.AddrPort{}, addr, cfg)
		hasty <- err
		l.run()
	}()
	defer func() { _ = l.Close() }()
	for trunksTo(addr) == 0 && len(hasty) == 0 {
		time.Sleep(time.Millisecond)
	}
	c, err := DialSHM(t.Context(), netip.AddrPort{}, addr, shmConfig)
	require.NoError(t, err)
	require.ErrorIs(t, <-hasty, unix.ETIMEDOUT)
	c.Stream.Abort()
	abortNext(t, l.queue)
}

func TestUnixSocketIsUpgradedOnlyWithBothMarks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	plain, err := net.Listen("unix", path)
	require.NoError(t, err)
	_, c, err := DialUnix(t.Context(), new(net.Dialer), path, shmConfig)
	require.ErrorIs(t, err, errPlainUnix)
	c.Close()
	s, err := plain.Accept()
	require.NoError(t, err)
	sent, err := io.ReadAll(s)
	require.NoError(t, err)
	require.Empty(t, sent)
	s.Close()
	plain.Close()

	q := NewQueue()
	l, err := ListenUnix(t.Context(), new(net.ListenConfig), path, shmConfig, q)
	require.NoError(t, err)
	q.Start(l)
	defer func() { _ = q.Close() }()
	unmarked, err := net.Dial("unix", path)
	require.NoError(t, err)
	defer unmarked.Close()
	item, err := q.Next()
	require.NoError(t, err)
	require.NoError(t, item.Plain.Close())
	fast, _, err := DialUnix(t.Context(), new(net.Dialer), path, shmConfig)
	require.NoError(t, err)
	fast.Stream.Abort()
	abortNext(t, q)
}
