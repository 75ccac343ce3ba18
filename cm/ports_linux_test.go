package cm

import (
	"net"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestPortPoolGivesEachPortOnce(t *testing.T) {
	const own = 8080
	var p *portPool
	testenv.NewNetwork(t).Inside(func() { p = newPortPool(own) }) // which has the usual ephemeral range
	seen := map[uint16]bool{}
	var last uint16
	for p.spare > 0 {
		port, ok := p.take()
		if n := int(port); !ok || seen[port] || n == own || n < firstPort || n >= p.low && n <= p.high {
			t.Fatalf("after %d ports, take gave %d, %v", len(seen), port, ok)
		}
		seen[port], last = true, port
	}
	require.NotEmpty(t, seen)
	p.give(last)
	again, ok := p.take()
	require.True(t, ok)
	require.Equal(t, last, again)
}

func TestPortPoolHoldsRealPortsWhenItRunsOut(t *testing.T) {
	p := newPortPool(8080)
	p.spare = 0
	port, ok := p.take()
	require.True(t, ok)
	_, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(int(port)))
	require.ErrorIs(t, err, unix.EADDRINUSE)
	p.give(port)
	require.Empty(t, p.bound)
	require.Zero(t, p.spare)
}
