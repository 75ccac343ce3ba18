//go:build linux

package fault

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A site is two places between which an acceptor greets: two pods that share a directory,
// or one adapter.
type site struct {
	t              *testing.T
	options        sdpnet.Options
	address        string
	client, server func(func())
	mark           int
}

func onGreetedPaths(t *testing.T, f func(t *testing.T, s site)) {
	t.Run("directory", func(t *testing.T) {
		s, _, _ := directorySite(t)
		f(t, s)
	})
	t.Run("rdma", func(t *testing.T) {
		_, options := testnet.Ours(testenv.AnchoredRDMA)
		here := func(f func()) { f() }
		f(t, site{t, options, testnet.AnyPort(t, testenv.AnchoredRDMA), here, here, 175})
	})
}

func directorySite(t *testing.T) (s site, client, server pod) {
	n := newNode(t, sharedDirectory(t))
	client, server = n.pod(1, 2), n.pod(1, 3)
	return site{t, sdpnet.Options{Rendezvous: n.directory}, ":0", client.Inside, server.Inside, 223}, client, server
}

// listen returns a listener, and the address at which to dial it.
func (s site) listen(plain bool) (l net.Listener, address string) {
	var err error
	s.server(func() {
		if plain {
			l, err = net.Listen("tcp", s.address)
		} else {
			l, err = (&sdpnet.ListenConfig{Options: s.options}).Listen(context.Background(), "tcp", s.address)
		}
	})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { l.Close() })
	if s.address == ":0" {
		return l, "10.88.1.3:" + portOf(l.Addr().String())
	}
	return l, l.Addr().String()
}

// dial returns a connection that expects a greeting.
func (s site) dial(address string) sdpnet.Conn {
	c := s.dialWith(&sdpnet.Dialer{Options: s.options}, address)
	require.NotEqual(s.t, "*net.TCPConn", fmt.Sprintf("%T", c), "%v", sdpnet.InfoOf(c).PassedOver)
	return c
}

func (s site) dialWith(d interface {
	Dial(network, address string) (net.Conn, error)
}, address string,
) sdpnet.Conn {
	var c net.Conn
	var err error
	s.client(func() { c, err = d.Dial("tcp", address) })
	require.NoError(s.t, err)
	s.t.Cleanup(func() { c.Close() })
	return c.(sdpnet.Conn)
}

// handOvers are the ways in which a program gives a connection to an heir, and closes it.
var handOvers = map[string]func(c net.Conn) (*os.File, error){
	"File": func(c net.Conn) (*os.File, error) { return c.(interface{ File() (*os.File, error) }).File() },
	"dup": func(c net.Conn) (*os.File, error) {
		fd, err := host.Duplicate(c.(syscall.Conn))
		return os.NewFile(uintptr(fd), "heir"), err
	},
	"SCM_RIGHTS": func(c net.Conn) (*os.File, error) {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		defer unix.Close(pair[0])
		defer unix.Close(pair[1])
		raw, _ := c.(syscall.Conn).SyscallConn() // fails only for a nil connection
		if err := host.Control(raw, func(fd int) error { return unix.Sendmsg(pair[0], nil, unix.UnixRights(fd), nil, 0) }); err != nil {
			return nil, err
		}
		rights := make([]byte, unix.CmsgSpace(4))
		_, _, _, _, err = unix.Recvmsg(pair[1], nil, rights, unix.MSG_CMSG_CLOEXEC)
		return os.NewFile(uintptr(binary.NativeEndian.Uint32(rights[unix.CmsgLen(0):])), "heir"), err
	},
}

func heirOf(t *testing.T, c net.Conn, how string) net.Conn {
	file, err := handOvers[how](c)
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, c.Close())
	heir, err := net.FileConn(file)
	require.NoError(t, err)
	t.Cleanup(func() { heir.Close() })
	return heir
}

// deliver checks that to gets just what from writes before it closes.
func deliver(t *testing.T, from, to net.Conn, data []byte) {
	t.Helper()
	writing := testnet.Go(func() error { _, err := from.Write(data); return errors.Join(err, from.Close()) })
	var got []byte
	require.NoError(t, testnet.Do(t, func() (err error) { got, err = io.ReadAll(to); return err }))
	require.NoError(t, writing.Wait(t))
	require.True(t, slices.Equal(data, got), "sent %d bytes and got %d, which start with %x", len(data), len(got), got[:min(len(got), 32)])
}

var someBytes = testnet.Stream{ID: 7}.Peek(1000)

func awaitInput(t *testing.T, c net.Conn) {
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	testenv.Eventually(t, func() error {
		if !host.Readable(raw) {
			return errors.New("nothing has arrived")
		}
		return nil
	})
}

func TestHeirOfADialerGetsTheStream(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		l, address := s.listen(false)
		for how := range handOvers {
			t.Log(how, "before Accept")
			heir := heirOf(t, s.dial(address), how)
			deliver(t, testnet.Accept(t, l), heir, someBytes)

			t.Log(how, "before the server's first byte")
			c, accepted := s.dial(address), testnet.Accept(t, l)
			deliver(t, accepted, heirOf(t, c, how), someBytes)

			t.Log(how, "after it")
			c, accepted = s.dial(address), testnet.Accept(t, l)
			_, err := accepted.Write(someBytes[:1])
			require.NoError(t, err)
			heir = heirOf(t, c, how)
			require.NoError(t, (&testnet.Stream{ID: 7}).Receive(heir, 1, 1))
			deliver(t, accepted, heir, someBytes)

			t.Log(how, "at both ends")
			c, accepted = s.dial(address), testnet.Accept(t, l)
			deliver(t, heirOf(t, accepted, how), heirOf(t, c, how), someBytes)
		}
	})
}

func TestControlOfADialerSeesNoGreeting(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		l, address := s.listen(false)
		c, accepted := s.dial(address), testnet.Accept(t, l)
		file, err := handOvers["dup"](c)
		require.NoError(t, err)
		defer file.Close()
		reader, err := net.FileConn(file)
		require.NoError(t, err)
		defer reader.Close()
		deliver(t, accepted, reader, someBytes)

		t.Log("a read inside Control")
		c, accepted = s.dial(address), testnet.Accept(t, l)
		raw, err := c.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		got, n := make([]byte, 100), 0
		require.NoError(t, raw.Control(func(fd uintptr) {
			_, _ = accepted.Write(someBytes[:10])
			for start := time.Now(); n <= 0 && time.Since(start) < testenv.Patience(); time.Sleep(time.Millisecond) {
				n, _ = unix.Read(int(fd), got)
			}
		}))
		require.Equal(t, someBytes[:10], got[:max(n, 0)])
	})
}

func TestRDMADialerThatSetsAnOptionMoves(t *testing.T) {
	l := testnet.Listen(t, testenv.AnchoredRDMA)
	c, accepted := testnet.Dial(t, testenv.AnchoredRDMA, l.Addr().String()), testnet.Accept(t, l)
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, host.Control(raw, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 60_000)
	}))
	testnet.MoveUp(t, c, accepted)
}

func TestHeirOfADialerGetsTheStreamOnceTheListenerHasClosed(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		for how := range handOvers {
			for _, succeeded := range []bool{false, true} {
				t.Log(how, "with a successor:", succeeded)
				l, address := s.listen(false)
				c, accepted := s.dial(address), testnet.Accept(t, l)
				require.NoError(t, l.Close())
				if next := s; succeeded {
					next.address = l.Addr().String()
					next.listen(false)
				}
				deliver(t, accepted, heirOf(t, c, how), someBytes)
			}
		}
	})
}

func TestRDMAServerThatListensNoMoreLeavesItsPortAndMoves(t *testing.T) {
	l := testnet.Listen(t, testenv.AnchoredRDMA)
	c, accepted := testnet.Dial(t, testenv.AnchoredRDMA, l.Addr().String()), testnet.Accept(t, l)
	require.NoError(t, l.Close())
	successor, err := sdpnet.Listen("rdma", l.Addr().String())
	require.NoError(t, err)
	defer successor.Close()
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, errors.Join(err, raw.Control(func(uintptr) {})))
	testnet.MoveUp(t, c, accepted)
}

func TestRDMADialerThatABusyServerHasForgottenCanHandItsSocketOn(t *testing.T) {
	l := testnet.Listen(t, testenv.AnchoredRDMA)
	c := testnet.Dial(t, testenv.AnchoredRDMA, l.Addr().String())
	accepted := heirOf(t, testnet.Accept(t, l), "File") // so the listener no longer knows of it
	t.Log("more connections are greeted than the listener remembers")
	for range 4200 {
		other, err := testnet.DialTo(testenv.AnchoredRDMA, l.Addr().String())
		require.NoError(t, err)
		served, err := l.Accept()
		require.NoError(t, err)
		_, err = served.Write([]byte{1})
		require.NoError(t, errors.Join(err, served.Close(), other.Close()))
	}
	deliver(t, accepted, heirOf(t, c, "File"), someBytes)
}

func TestRDMASuccessorDoesNotGreetADialerThatHasWithdrawn(t *testing.T) {
	l := testnet.Listen(t, testenv.AnchoredRDMA)
	heir := heirOf(t, testnet.Dial(t, testenv.AnchoredRDMA, l.Addr().String()), "File")
	file, err := l.(interface{ File() (*os.File, error) }).File()
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, l.Close())
	inherited, err := net.FileListener(file)
	require.NoError(t, err)
	_, options := testnet.Ours(testenv.AnchoredRDMA)
	successor, err := (&sdpnet.ListenConfig{Options: options}).Upgrade(inherited.(*net.TCPListener))
	require.NoError(t, err)
	defer successor.Close()
	// This dial asks the successor, from the same address.
	c := testnet.Dial(t, testenv.AnchoredRDMA, l.Addr().String())
	deliver(t, testnet.Accept(t, successor), heir, someBytes)
	testnet.MoveUp(t, c, testnet.Accept(t, successor))
}

// To the dialer, this is a greeting whose packets are being lost.
func TestSocketIsNotHandedOnWhileAGreetingMayBeOnItsWay(t *testing.T) {
	t.Parallel()
	s, _, _ := directorySite(t)
	l, address := s.listen(false)
	c, accepted := s.dial(address), testnet.Accept(t, l)
	require.NoError(t, os.Remove(filepath.Join(s.options.Rendezvous, c.LocalAddr().String())))
	_, err := handOvers["SCM_RIGHTS"](c)
	require.ErrorContains(t, err, "greeting")
	deliver(t, accepted, c, someBytes)
}

func TestHeirOfADialerToAPlainServerGetsTheStream(t *testing.T) {
	s, _, _ := directorySite(t)
	for how := range handOvers {
		for _, speaksFirst := range []bool{false, true} {
			l, address := s.listen(true)
			c, accepted := s.dial(address), testnet.Accept(t, l)
			if speaksFirst {
				_, err := accepted.Write(someBytes)
				require.NoError(t, err)
				awaitInput(t, c)
			}
			heir := heirOf(t, c, how)
			if speaksFirst {
				require.NoError(t, (&testnet.Stream{ID: 7}).Receive(heir, len(someBytes), 100))
			}
			deliver(t, accepted, heir, someBytes)
		}
	}
	left, err := os.ReadDir(s.options.Rendezvous)
	require.NoError(t, err)
	require.Empty(t, left, "a claim has outlasted its connection")
}

func TestHeirOfAnAcceptorEndsItsStreamCleanly(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		for how := range handOvers {
			l, address := s.listen(false)
			c, accepted := s.dial(address), testnet.Accept(t, l)
			_, err := c.Write([]byte{1})
			require.NoError(t, err)
			awaitInput(t, accepted)
			heir := heirOf(t, accepted, how)
			_, err = heir.Read(make([]byte, 1))
			require.NoError(t, err)
			deliver(t, heir, c, testnet.Stream{ID: 1}.Peek(testenv.Scale(1_000_000, 100_000)))
		}
	})
}

func TestRawReadOfADialerSeesNoGreeting(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		l, address := s.listen(false)
		c, accepted := s.dial(address), testnet.Accept(t, l)
		raw, err := c.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		got, n, calls := make([]byte, 100), 0, 0
		require.NoError(t, raw.Read(func(fd uintptr) bool {
			if calls++; calls == 1 { // the greeting arrives while the program has the descriptor
				_, _ = accepted.Write(someBytes[:10])
				time.Sleep(10 * time.Millisecond)
			}
			n, err = unix.Read(int(fd), got)
			return !errors.Is(err, unix.EAGAIN)
		}))
		require.NoError(t, err)
		require.Equal(t, someBytes[:10], got[:n])
		testnet.MoveUp(t, c, accepted)
	})
}

func TestPlainClientIsNotGreetedWhateverItsHopLimit(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		l, address := s.listen(false)
		for _, hops := range []int{150, 180, 181, 195, 200, s.mark - 5, s.mark} {
			c := s.dialWith(&net.Dialer{Control: withHopLimit(hops)}, address)
			deliver(t, testnet.Accept(t, l), c, someBytes)
		}
	})
}

func TestHostWhoseHopLimitLooksLikeAMarkClaimsNothing(t *testing.T) {
	s, client, _ := directorySite(t)
	sysctl(t, client.Network, "ipv4/ip_default_ttl", fmt.Sprint(s.mark))
	_, address := s.listen(false)
	c := s.dialWith(&sdpnet.Dialer{Options: s.options}, address)
	require.IsType(t, new(net.TCPConn), c)
	require.Contains(t, sdpnet.InfoOf(c).PassedOver[0].Cause, "default hop limit")
}

func TestDialWhoseRemoteAddrIsNotWhatWasDialed(t *testing.T) {
	s, _, server := directorySite(t)
	l, address := s.listen(false)
	c := s.dial(net.JoinHostPort(server.ip6+"%eth0", portOf(address)))
	accepted := testnet.Accept(t, l)
	testnet.MoveUp(t, c, accepted)
	deliver(t, accepted, c, someBytes)

	t.Log("the kernel takes the wildcard for the local address")
	local := testnet.Listen(t, testnet.Auto)
	d := sdpnet.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	near, err := d.Dial("tcp", "0.0.0.0:"+portOf(local.Addr().String()))
	require.NoError(t, err)
	defer near.Close()
	testnet.MoveUp(t, near, testnet.Accept(t, local))
}

// A plain server may start with anything, such as a greeting that it has seen.
func TestFirstBytesThatLookLikeAGreetingArrive(t *testing.T) {
	s, _, _ := directorySite(t)
	secret := someBytes[:16]
	sum := sha256.Sum256(slices.Concat([]byte("sdpnet greeting 3"), secret))
	for _, first := range [][]byte{slices.Concat(secret, sum[:16]), slices.Concat([]byte("\x9f\xd3sdpnet anchor\x02"), secret), {1}} {
		l, address := s.listen(true)
		c := s.dial(address)
		deliver(t, testnet.Accept(t, l), c, first)
	}
}

func TestServerThatSpeaksFirstAndListensNoMoreMoves(t *testing.T) {
	onGreetedPaths(t, func(t *testing.T, s site) {
		l, address := s.listen(false)
		accepted := make(chan net.Conn, 1)
		speaking := testnet.Go(func() error {
			c, err := l.Accept()
			if err == nil {
				accepted <- c
				_, err = c.Write(someBytes)
			}
			return errors.Join(err, l.Close())
		})
		c := s.dial(address)
		require.NoError(t, speaking.Wait(t))
		server := <-accepted
		defer server.Close()
		require.NoError(t, (&testnet.Stream{ID: 7}).Receive(c, len(someBytes), 100))
		testnet.MoveUp(t, c, server)
	})
}

// The client only writes, so its greeting comes alone. It exits at any moment of the pairing.
func TestExitOfAClientThatOnlyWritesLosesNothing(t *testing.T) {
	run := func(t *testing.T, l net.Listener, start func() remote, network, address string) {
		moves := 0
		for round := 0; round < rounds(20) || moves == 0; round++ {
			require.Less(t, round, 200, "no stream has moved")
			client := start()
			client.do("dial", network, address)
			c := testnet.Accept(t, l)
			var in testnet.Stream
			exited := make(chan struct{})
			reading := testnet.Go(func() error {
				if round%2 == 0 { // which leaves the bytes in the kernels until then
					<-exited
				}
				return in.Drain(c)
			})
			const piece = 4000
			pieces := 1 + round%12
			for range pieces - 1 {
				client.do("send", piece)
				time.Sleep(testenv.Scale(time.Duration(round)*20*time.Microsecond, 100*time.Millisecond))
			}
			client.Send("send-and-exit", piece, false)
			require.NoError(t, client.Wait())
			close(exited)
			require.Equal(t, io.EOF, reading.Wait(t))
			require.EqualValues(t, pieces*piece, in.Offset)
			if paths := sdpnet.InfoOf(c).Paths; paths.SHM.Received+paths.RDMA.Received > 0 {
				moves++
			}
			require.NoError(t, c.Close())
		}
	}
	t.Run("directory", func(t *testing.T) {
		s, client, _ := directorySite(t)
		defer testenv.SetMoves(testenv.Eager)()
		l, address := s.listen(false)
		run(t, l, func() remote { return client.start(stranger, eager) }, testnet.Auto, address)
	})
	t.Run("rdma", func(t *testing.T) {
		defer testenv.SetMoves(testenv.Eager)()
		l := testnet.Listen(t, testenv.AnchoredRDMA)
		run(t, l, func() remote { return startAs(t, testenv.Spec{Env: []string{eager}}) }, testenv.AnchoredRDMA, l.Addr().String())
	})
}
