package shm

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/sdp"
)

var settings = &config.Config{}

// acceptAll accepts every connection whose Hello can be read.
type acceptAll struct {
	links chan accepted
	// delays holds functions. Each runs in one Open, just before it accepts.
	delays chan func()
}

type accepted struct {
	link         *Link
	ours, theirs sdp.Hello
}

func (a accepted) stream() *sdp.Conn { return sdp.Open(a.link, a.ours, a.theirs, settings) }

func (a accepted) leg() *sdp.Leg { return sdp.OpenLeg(a.link, a.ours, a.theirs, settings) }

func (a acceptAll) Open(l *Link, hello []byte) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err != nil || len(a.links) == cap(a.links) {
		return config.RefusedMalformed
	}
	select {
	case delay := <-a.delays:
		delay()
	default:
	}
	ours := sdp.NewHello(l, settings)
	if l.Accept(ours.AppendAck(nil), 4242) != nil {
		return config.RefusedMalformed
	}
	a.links <- accepted{l, ours, theirs}
	return 0
}

func (acceptAll) Closed(uint16) {}

func (a acceptAll) admit(Route) (Acceptor, config.Refusal) { return a, 0 }

func socketPair(t testing.TB) (a, b int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	return fds[0], fds[1]
}

type welcomed struct {
	trunk *Listener
	err   error
}

func welcome(ctx context.Context, fd int, user uint32, a acceptAll) <-chan welcomed {
	done := make(chan welcomed, 1)
	go func() {
		t, err := Welcome(ctx, host.NewUnixConn(fd), user, false, a.admit)
		done <- welcomed{t, err}
	}()
	return done
}

// rig is both ends of a trunk.
type rig struct {
	dialer   *Dialer
	listener *Listener
	letGo    func() // lets the dialer's end be freed
	acceptAll
}

func newRig(t testing.TB, user uint32) *rig {
	r := &rig{acceptAll: acceptAll{links: make(chan accepted, 256), delays: make(chan func(), 1)}}
	a, b := socketPair(t)
	done := welcome(t.Context(), b, user, r.acceptAll)
	var err error
	r.dialer, _, err = Connect(t.Context(), host.NewUnixConn(a), Route{}, 0)
	require.NoError(t, err)
	r.dialer.hold() // or a slow test would outlast emptyLinger
	r.letGo = sync.OnceFunc(r.dialer.dropHold)
	w := <-done
	require.NoError(t, w.err)
	r.listener = w.trunk
	t.Cleanup(func() {
		r.letGo()
		r.dialer.Retire()
		r.listener.Retire()
	})
	return r
}

func (r *rig) dial(ctx context.Context) (accepted, error) {
	l, err := r.dialer.Open()
	if err != nil {
		return accepted{}, err
	}
	ours := sdp.NewHello(l, settings)
	ack, _, err := l.Request(ctx, ours.AppendRequest(nil), 0)
	if err != nil {
		return accepted{}, err
	}
	theirs, err := sdp.ParseHelloAck(ack)
	return accepted{l, ours, theirs}, err
}

func (r *rig) connect(t testing.TB) (client, server accepted) {
	client, err := r.dial(t.Context())
	require.NoError(t, err)
	return client, <-r.links
}

func (r *rig) streams(t testing.TB) (client, server *sdp.Conn) {
	c, s := r.connect(t)
	client, server = c.stream(), s.stream()
	t.Cleanup(func() {
		client.Abort()
		server.Abort()
	})
	return client, server
}

func (t *trunk) isFreed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.freed
}
