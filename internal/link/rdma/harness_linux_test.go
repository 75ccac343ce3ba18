package rdma_test

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// begin opens the device, applies the changes, and has the test end only when
// all that it took is given back.
func begin(t *testing.T, changes ...func(*testing.T)) {
	e, err := rdmacm.Bind(anyPort(t), &own)
	require.NoError(t, err)
	e.Close()
	for _, change := range changes {
		change(t)
	}
	t.Cleanup(func() { awaitNothingLeft(t) })
}

// These are for begin. They skip a test on a device that it cannot run on.

func needSharedQueue(t *testing.T) {
	attr := rdmacm.OpenDevices()[0].Attr
	testenv.NeedFeature(t, "a shared receive queue", attr.MaxSRQ > 0 && !attr.IWARP)
}

func needSoftRoCE(t *testing.T) {
	attr := rdmacm.OpenDevices()[0].Attr
	testenv.NeedFeature(t, "the known features of Soft-RoCE", attr.Software && !attr.IWARP)
}

func awaitNothingLeft(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if n := sdpnet.ReadStats().PinnedBytes; n != 0 {
			return fmt.Errorf("%d bytes are pinned", n)
		}
		return rdma.Leftovers()
	})
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !done() {
			return errors.New("still waiting for " + what)
		}
		return nil
	})
}

func anyPort(t *testing.T) netip.AddrPort {
	return netip.MustParseAddrPort(testnet.AnyPort(t, "rdma"))
}

func echoing(t *testing.T) (dialed sdpnet.Conn) {
	dialed, accepted := testnet.Pair(t, "rdma")
	go testnet.Echo(accepted)
	return dialed
}

func roundTrip(t *testing.T, c io.ReadWriter, n int) {
	t.Helper()
	require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(c, 1, n) }))
}

// listenBare serves an RDMA port with no engine and no TCP socket behind it.
func listenBare(t *testing.T, addr netip.AddrPort) (netip.AddrPort, func() *rdmacm.Request) {
	requests := make(chan *rdmacm.Request, 16)
	l, err := rdmacm.Listen(addr, rdmacm.ListenOptions{Config: &own, Handle: func(r *rdmacm.Request) { requests <- r }})
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l.Addr(), func() (r *rdmacm.Request) {
		_ = testnet.Do(t, func() error { r = <-requests; return nil })
		return r
	}
}

// linkTo returns a link that is ready to connect.
func linkTo(t *testing.T, remote netip.AddrPort, cfg config.Config) *rdma.Link {
	e, err := rdmacm.Bind(anyPort(t), &own)
	require.NoError(t, err)
	require.NoError(t, e.Resolve(t.Context(), remote))
	return newLink(t, e, cfg)
}

func newLink(t *testing.T, e *rdmacm.Endpoint, cfg config.Config) *rdma.Link {
	l, err := rdma.NewLink(t.Context(), e, &cfg)
	if err != nil {
		e.Close() // or every later test would find it left over
	}
	require.NoError(t, err)
	t.Cleanup(func() { l.Close(link.Abandon) })
	return l
}

// barePair returns two connected links with no engine, so with no credits.
func barePair(t *testing.T, dialer, listener config.Config) (dialed, accepted *rdma.Link) {
	addr, nextRequest := listenBare(t, anyPort(t))
	dialed = linkTo(t, addr, dialer)
	connect := testnet.Go(func() error { _, err := dialed.Connect(t.Context(), nil); return err })
	accepted = newLink(t, nextRequest().Endpoint, listener)
	require.NoError(t, accepted.Accept(nil))
	require.NoError(t, connect.Wait(t))
	return dialed, accepted
}

func send(t *testing.T, l *rdma.Link, m string) {
	t.Helper()
	var b []byte
	until(t, "room", func() bool { b = l.Reserve(len(m)); return len(b) == len(m) })
	l.Commit(copy(b, m), false)
}

// next waits for a message, which it does not release, or for the link's end.
func next(t *testing.T, l *rdma.Link) (_ string, err error) {
	t.Helper()
	var m []byte
	until(t, "a message", func() bool { m, err = l.Next(); return m != nil || err != nil })
	return string(m), err
}

// pass sends m from one link and checks it at the other, where it stays lent.
func pass(t *testing.T, from, to *rdma.Link, m string) {
	t.Helper()
	send(t, from, m)
	got, err := next(t, to)
	require.NoError(t, err)
	require.Equal(t, m, got)
}

// end skips a link's messages, and returns its error.
func end(t *testing.T, l *rdma.Link) error {
	t.Helper()
	for {
		if _, err := next(t, l); err != nil {
			return err
		}
	}
}
