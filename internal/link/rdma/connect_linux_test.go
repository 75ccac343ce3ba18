package rdma_test

import (
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/sdp"
)

func startDial(ctx context.Context, address string) *testnet.Call {
	return testnet.Go(func() error {
		c, err := testnet.DialContext(ctx, "rdma", address)
		if err == nil {
			c.Close()
		}
		return err
	})
}

func TestRDMARejectReachesTheDialError(t *testing.T) {
	begin(t)
	addr, nextRequest := listenBare(t, anyPort(t))
	for reason, text := range map[config.Refusal]string{
		config.RefusedVersion: "no common protocol version",
		config.RefusedBacklog: "backlog is full",
		config.RefusedMemory:  "no memory",
		200:                   "reason 200",
	} {
		dial := startDial(t.Context(), addr.String())
		nextRequest().Reject(reason)
		assert.ErrorIs(t, dial.Wait(t), syscall.ECONNREFUSED)
		assert.ErrorContains(t, dial.Err(), text)
	}
}

func TestRDMAListenerRejectsBadHellos(t *testing.T) {
	begin(t)
	l := testnet.Listen(t, "rdma")
	for _, c := range []struct {
		at    int
		value byte
		want  config.Refusal
	}{{16, 0x32, config.RefusedVersion}, {32, 'x', config.RefusedVersion}, {0, 0x55, config.RefusedMalformed}} {
		k := linkTo(t, l.Addr().(*net.TCPAddr).AddrPort(), own)
		hello := sdp.NewHello(k, &own).AppendRequest(nil)
		hello[c.at] = c.value
		_, err := k.Connect(t.Context(), hello)
		assert.ErrorIs(t, err, c.want)
	}
	go testnet.ServeEcho(l)
	roundTrip(t, testnet.Dial(t, "rdma", l.Addr().String()), 10)
}

// listenSilently holds one port for both TCP and RDMA, and answers on neither.
func listenSilently(t *testing.T) (net.Listener, netip.AddrPort, func() *rdmacm.Request) {
	tcp, err := net.Listen("tcp", testnet.AnyPort(t, "rdma"))
	require.NoError(t, err)
	t.Cleanup(func() { tcp.Close() })
	addr, nextRequest := listenBare(t, tcp.Addr().(*net.TCPAddr).AddrPort())
	return tcp, addr, nextRequest
}

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}

func TestRDMACancelLeavesNothing(t *testing.T) {
	// Each waits for a step of the dial, and returns what checks the listener's side.
	steps := map[string]func(*testing.T, *rdmacm.Request, net.Listener) func(){
		"awaiting the reply": func(t *testing.T, r *rdmacm.Request, _ net.Listener) func() {
			return func() {
				// The kernel says nothing of a request until it is answered. The
				// first step after it has heard of the withdrawal fails.
				k, err := rdma.NewLink(t.Context(), r.Endpoint, &own)
				if err != nil {
					r.Close()
					assert.ErrorIs(t, err, syscall.EINVAL)
					return
				}
				defer k.Close(link.Abandon)
				if k.Accept(nil) == nil {
					assert.ErrorIs(t, end(t, k), syscall.ECONNRESET)
				}
			}
		},
		"awaiting the proof": func(t *testing.T, r *rdmacm.Request, tcp net.Listener) func() {
			k := newLink(t, r.Endpoint, own)
			require.NoError(t, k.Accept(sdp.NewHello(k, &own).AppendAck(nil)))
			testnet.Accept(t, tcp)
			return func() { assert.ErrorIs(t, end(t, k), syscall.ECONNRESET) }
		},
	}
	begin(t, rdma.AwaitDisconnectsForEver)
	leavesNothing := func(name string, f func(*testing.T)) {
		before := descriptors(t)
		t.Run(name, f)
		awaitNothingLeft(t)
		until(t, "descriptors to close", func() bool { return descriptors(t) <= before })
	}
	for name, reach := range steps {
		leavesNothing(name, func(t *testing.T) {
			tcp, addr, nextRequest := listenSilently(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			dial := startDial(ctx, addr.String())
			check := reach(t, nextRequest(), tcp)
			cancel()
			require.ErrorIs(t, dial.Wait(t), context.Canceled)
			check()
		})
	}
}

func TestRDMACancelAtAnyMomentLeavesNothing(t *testing.T) {
	begin(t)
	l := testnet.Listen(t, "rdma")
	go testnet.ServeEcho(l)
	cancelled := 0
	for delay, done := time.Duration(0), 0; done < 3; delay += delay/8 + 50*time.Microsecond {
		ctx, cancel := context.WithCancel(t.Context())
		if delay == 0 {
			cancel()
		}
		time.AfterFunc(delay, cancel)
		if err := startDial(ctx, l.Addr().String()).Wait(t); err == nil {
			done++
		} else {
			require.ErrorIs(t, err, context.Canceled)
			cancelled++
		}
	}
	t.Logf("%d dials were cancelled", cancelled)
	awaitNothingLeft(t)
}

// A listener that closes or dies during the proof is a reset, whichever of its
// two connections shows it. The kernel may leave the TCP one with no word at all.
func TestRDMAListenerGoesDuringTheProof(t *testing.T) {
	for name, leave := range map[string]func(*testing.T, *rdma.Link, net.Conn){
		"the link ends": func(_ *testing.T, k *rdma.Link, _ net.Conn) { k.Close(link.Abandon) },
		"TCP ends": func(t *testing.T, k *rdma.Link, c net.Conn) {
			c.Close()
			assert.ErrorIs(t, end(t, k), syscall.ECONNRESET)
			k.Close(link.Abandon)
		},
	} {
		t.Run(name, func(t *testing.T) {
			begin(t)
			tcp, addr, nextRequest := listenSilently(t)
			dial := startDial(t.Context(), addr.String())
			k, err := rdma.NewLink(t.Context(), nextRequest().Endpoint, &own)
			require.NoError(t, err)
			require.NoError(t, k.Accept(sdp.NewHello(k, &own).AppendAck(nil)))
			leave(t, k, testnet.Accept(t, tcp))
			require.ErrorIs(t, dial.Wait(t), syscall.ECONNRESET)
		})
	}
}

// The listener's link ends before the dialer's last handshake message is in.
func TestRDMAEarlyEndReachesTheDialer(t *testing.T) {
	begin(t, rdma.AwaitDisconnectsForEver)
	addr, nextRequest := listenBare(t, anyPort(t))
	for range 10 {
		dialed := linkTo(t, addr, own)
		connect := testnet.Go(func() error { _, err := dialed.Connect(t.Context(), nil); return err })
		accepted := newLink(t, nextRequest().Endpoint, own)
		require.NoError(t, accepted.AcceptAndFail())
		if connect.Wait(t) == nil {
			require.ErrorIs(t, end(t, dialed), syscall.ECONNRESET)
		}
	}
}

func TestRDMAManyDialsFromOneAddress(t *testing.T) {
	begin(t)
	l := testnet.Listen(t, "rdma")
	d := sdpnet.Dialer{LocalAddr: net.TCPAddrFromAddrPort(anyPort(t))}
	conns := make([]net.Conn, 40)
	var dials []*testnet.Call
	for i := range conns {
		dials = append(dials, testnet.Go(func() (err error) { conns[i], err = d.Dial("rdma", l.Addr().String()); return err }))
	}
	dialed, accepted := map[string]bool{}, map[string]bool{}
	for i, dial := range dials {
		require.NoError(t, dial.Wait(t))
		defer conns[i].Close()
		assert.Equal(t, anyPort(t).Addr(), conns[i].LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap())
		dialed[conns[i].LocalAddr().String()] = true
		accepted[testnet.Accept(t, l).RemoteAddr().String()] = true
	}
	assert.Len(t, dialed, len(conns))
	assert.Equal(t, dialed, accepted)
}

func TestRDMADialFromFixedPort(t *testing.T) {
	begin(t)
	l, spare := testnet.Listen(t, "rdma"), testnet.Listen(t, "rdma")
	require.NoError(t, spare.Close())
	d := sdpnet.Dialer{LocalAddr: spare.Addr()}
	c, err := d.Dial("rdma", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	assert.Equal(t, spare.Addr().String(), c.LocalAddr().String())
	assert.Equal(t, spare.Addr().String(), testnet.Accept(t, l).RemoteAddr().String())
	_, err = d.Dial("rdma", l.Addr().String())
	assert.ErrorIs(t, err, syscall.EADDRINUSE)
}
