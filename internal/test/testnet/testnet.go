// Package testnet gives black-box tests connections on a named transport,
// streams whose every byte can be checked, and watchdogs against hangs.
//
// The network "tcp" is package net itself, untouched by this module: a test
// that passes there is right about TCP. The network [Auto] is sdpnet's "tcp".
package testnet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

const (
	// Auto stands for sdpnet's network "tcp", which chooses a transport itself.
	Auto = "auto"
	// Hasty is Auto for a dial to a listener that may not answer, in spite of
	// [testenv.AwaitFastPaths].
	Hasty = "hasty"
)

// Ours returns sdpnet's name for a test network other than "tcp", and its options.
func Ours(network string) (name string, o sdpnet.Options) {
	switch network {
	case Hasty:
		o.HandshakeTimeout = 300 * time.Millisecond
	case testenv.AnchoredRDMA:
		o.Transports = []sdpnet.Transport{sdpnet.RDMA, sdpnet.TCP}
	case Auto, testenv.AnchoredSHM:
	default:
		return network, o
	}
	return "tcp", o
}

// ListenAt listens on network.
func ListenAt(network, address string) (net.Listener, error) {
	if network == "tcp" {
		return net.Listen("tcp", address)
	}
	var lc sdpnet.ListenConfig
	network, lc.Options = Ours(network)
	return lc.Listen(context.Background(), network, address)
}

// DialContext dials on network.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if network == "tcp" {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	var d sdpnet.Dialer
	network, d.Options = Ours(network)
	return d.DialContext(ctx, network, address)
}

// DialTo dials on network, and gives up after [testenv.Patience].
func DialTo(network, address string) (sdpnet.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience())
	defer cancel()
	c, err := DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c.(sdpnet.Conn), nil
}

// AnyPort returns the address on which a test of network listens.
func AnyPort(t testing.TB, network string) string {
	t.Helper()
	return net.JoinHostPort(testenv.Host(t, network), "0")
}

// OwnPort is [AnyPort] for a test that gives its port up and counts on its
// staying free. On loopback, no other test and no dialer has its IP address.
func OwnPort(t testing.TB, network string) string {
	t.Helper()
	if address := AnyPort(t, network); testenv.TransportOf(network) == "rdma" {
		return address
	}
	octet := func() byte { return byte(1 + rand.IntN(254)) }
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, octet(), octet(), octet()}), 0).String()
}

// Listen returns a listener on a free port, which is closed with the test.
func Listen(t testing.TB, network string) sdpnet.Listener {
	t.Helper()
	l, err := ListenAt(network, AnyPort(t, network))
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l.(sdpnet.Listener)
}

// Dial returns a connection that is closed with the test. Unless network is
// Auto or Hasty, it checks that the connection is on that transport.
func Dial(t testing.TB, network, address string) sdpnet.Conn {
	t.Helper()
	c, err := DialTo(network, address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	if network != Auto && network != Hasty {
		require.Equal(t, testenv.TransportOf(network), sdpnet.TransportOf(c).String())
	}
	return c
}

// Accept returns l's next connection, which is closed with the test.
func Accept(t testing.TB, l net.Listener) sdpnet.Conn {
	t.Helper()
	var c net.Conn
	require.NoError(t, Go(func() (err error) { c, err = l.Accept(); return err }).Wait(t))
	t.Cleanup(func() { c.Close() })
	return c.(sdpnet.Conn)
}

// Pair returns the two ends of a new connection, which are on the network's transport.
func Pair(t testing.TB, network string) (dialed, accepted sdpnet.Conn) {
	t.Helper()
	return PairOn(t, network, Listen(t, network))
}

// PairOn is [Pair] with a listener that is there already.
func PairOn(t testing.TB, network string, l net.Listener) (dialed, accepted sdpnet.Conn) {
	t.Helper()
	dialed = Dial(t, network, l.Addr().String())
	accepted = Accept(t, l)
	if testenv.Anchored(network) {
		MoveUp(t, dialed, accepted)
	}
	return dialed, accepted
}

// MoveUp passes bytes to and fro until both directions of an anchored stream have
// carried one on a fast path.
func MoveUp(t testing.TB, a, b net.Conn) {
	t.Helper()
	pass := func(from, to net.Conn) (fast bool, err error) {
		before, one := sdpnet.InfoOf(to).Paths.TCP.Received, []byte{0}
		if _, err = from.Write(one); err == nil {
			_, err = io.ReadFull(to, one)
		}
		return sdpnet.InfoOf(to).Paths.TCP.Received == before, err
	}
	require.NoError(t, Do(t, func() error {
		for start := time.Now(); time.Since(start) < testenv.Patience()/2; time.Sleep(min(time.Since(start)/16, testenv.Scale(time.Millisecond, 20*time.Millisecond))) {
			there, err1 := pass(a, b)
			back, err2 := pass(b, a)
			if err := errors.Join(err1, err2); err != nil || there && back && sdpnet.InfoOf(a).Moves != nil {
				return err
			}
		}
		return fmt.Errorf("the stream does not move: %v; at the other end: %v", sdpnet.InfoOf(a).PassedOver, sdpnet.InfoOf(b).PassedOver)
	}))
}

// Fill writes s until c, whose peer does not read, takes no more. It returns how far s has come.
func Fill(c net.Conn, s *Stream) (int64, error) {
	for before := int64(-1); s.Offset != before || s.Offset == 0; {
		before = s.Offset
		if err := c.SetWriteDeadline(time.Now().Add(testenv.Scale(200*time.Millisecond, time.Second))); err != nil {
			return s.Offset, err
		}
		if err := s.Send(c, 1<<30, 8<<10); !errors.Is(err, os.ErrDeadlineExceeded) {
			return s.Offset, err
		}
	}
	return s.Offset, c.SetWriteDeadline(time.Time{})
}

// ServeEcho sends back what each of l's connections receives, until l closes.
func ServeEcho(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go Echo(c)
	}
}

// Echo sends back what c receives, and closes c when that ends. It passes a
// failure on as a reset.
func Echo(c net.Conn) {
	defer c.Close()
	if err := echo(c); err != nil {
		if l, ok := c.(interface{ SetLinger(int) error }); ok {
			_ = l.SetLinger(0)
		}
	}
}
