package stream

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// trunk is both ends of shared memory.
type trunk struct {
	settings *config.Config
	dialer   *shm.Dialer
	accepted chan *sdp.Leg
}

func newTrunk(t *testing.T, settings *config.Config) *trunk {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	k := &trunk{settings: settings, accepted: make(chan *sdp.Leg, 1)}
	together(t, func() error {
		_, err := shm.Welcome(t.Context(), host.NewUnixConn(fds[1]), uint32(os.Geteuid()), false, func(shm.Route) (shm.Acceptor, config.Refusal) { return k, 0 })
		return err
	}, func() (err error) {
		k.dialer, _, err = shm.Connect(t.Context(), host.NewUnixConn(fds[0]), shm.Route{}, 0)
		return err
	})
	// An open link keeps the trunk from ending while it has no other.
	for _, leg := range k.newLegs() {
		t.Cleanup(leg.Close)
	}
	return k
}

func (k *trunk) Open(l *shm.Link, hello []byte) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	ours := sdp.NewHello(l, k.settings)
	if err != nil || l.Accept(ours.AppendAck(nil), 0) != nil {
		return config.RefusedMalformed
	}
	go func() { k.accepted <- sdp.OpenLeg(l, ours, theirs, k.settings) }()
	return 0
}

func (*trunk) Closed(uint16) {}

// newLegs returns none once the trunk has ended.
func (k *trunk) newLegs() []*sdp.Leg {
	l, err := k.dialer.Open()
	if err != nil {
		return nil
	}
	ours := sdp.NewHello(l, k.settings)
	ack, _, err := l.Request(context.Background(), ours.AppendRequest(nil), 0)
	if err != nil {
		return nil
	}
	theirs, _ := sdp.ParseHelloAck(ack) // it is our own
	return []*sdp.Leg{sdp.OpenLeg(l, ours, theirs, k.settings), <-k.accepted}
}
