package rdmacm_test

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

func answering(t *testing.T, addr netip.AddrPort) *rdmacm.Listener {
	l, err := rdmacm.Listen(addr, rdmacm.ListenOptions{Config: new(config.Config), Handle: func(r *rdmacm.Request) {
		r.RejectWith(append([]byte("re: "), r.Data...))
	}})
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestRDMAAskGetsTheListenersAnswer(t *testing.T) {
	local := netip.MustParseAddrPort(testnet.AnyPort(t, "rdma"))
	require.Contains(t, rdmacm.Addrs(), local.Addr())
	l := answering(t, netip.MustParseAddrPort("[::]:0"))
	remote := netip.AddrPortFrom(local.Addr(), l.Addr().Port())
	var asks []*testnet.Call
	for i := range 20 {
		asks = append(asks, testnet.Go(func() error {
			answer, err := rdmacm.Ask(t.Context(), local, remote, fmt.Append(nil, i))
			assert.Equal(t, fmt.Sprint("re: ", i), string(bytes.TrimRight(answer, "\x00")))
			return err
		}))
	}
	for _, ask := range asks {
		require.NoError(t, ask.Wait(t))
	}
	require.NoError(t, l.Close())
	_, err := rdmacm.Ask(t.Context(), local, remote, nil)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	testenv.Eventually(t, rdmacm.Leftover)
}

// Only the failover of a bond makes the kernel report this, so the test does.
func TestRDMAListensAgainWhenItsAddressMoves(t *testing.T) {
	local := netip.MustParseAddrPort(testnet.AnyPort(t, "rdma"))
	l := answering(t, local)
	before := l.Endpoint()
	before.Inject(verbs.AddrChange)
	testenv.Eventually(t, func() error {
		if l.Endpoint() == before {
			return errors.New("the listener has its old endpoint")
		}
		_, err := rdmacm.Ask(t.Context(), local, l.Addr(), nil)
		return err
	})
}
