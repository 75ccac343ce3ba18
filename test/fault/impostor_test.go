//go:build linux

package fault

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// Any user can take or call the abstract names by which the two ends of an
// anchored connection find each other.

// abstractNames returns the names in this network namespace that contain part.
func abstractNames(t *testing.T, part string) (names []string) {
	// /proc/net is the main thread's, which another test may have moved for good.
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	require.NoError(t, err)
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) == 8 && strings.HasPrefix(f[7], "@") && strings.Contains(f[7], part) {
			names = append(names, f[7])
		}
	}
	return names
}

// signOf returns the name that would say that l takes anchored connections. It
// learns the form as any user could, from a listener of its own.
func signOf(t *testing.T, l net.Listener) (name string) {
	plain := testnet.Listen(t, "tcp").(*net.TCPListener)
	part := "/" + inodeOf(t, plain) + "/"
	model, err := sdpnet.Upgrade(plain)
	require.NoError(t, err)
	defer model.Close()
	testenv.Eventually(t, func() error {
		for _, found := range abstractNames(t, part) {
			name = strings.Replace(found, part, "/"+inodeOf(t, l)+"/", 1)
			return nil
		}
		return fmt.Errorf("no abstract name has %s", part)
	})
	return name
}

// meetingPlaceOf returns the name at which a dialer waits for its acceptor. It follows
// from the connection's addresses, which any user can see.
func meetingPlaceOf(dialed net.Conn) string {
	h := fnv.New128a()
	for _, end := range []net.Addr{dialed.LocalAddr(), dialed.RemoteAddr()} {
		b, _ := host.AddrPort(end).MarshalBinary()
		h.Write(b)
	}
	return fmt.Sprintf("@sdpnet-anchor/%x", h.Sum(nil))
}

// offerToAll waits at a name as a dialer would, and counts what it is sent.
func offerToAll(name string) (*squatter, error) {
	l, err := net.Listen("unix", name)
	if err != nil {
		return nil, err
	}
	s := new(squatter)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = c.Write(append([]byte("sdp3"), make([]byte, 32)...))
			n, _ := c.Read(make([]byte, 4096))
			s.loot.Add(int64(n))
			s.callers.Add(1)
			c.Close()
		}
	}()
	return s, nil
}

// knock calls at a name as an acceptor would, and returns how many bytes it is sent.
func knock(name string) (int, error) {
	c, err := net.Dial("unix", name)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	n, err := c.Read(make([]byte, 4096))
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

// impostors are another user, and the connection's own. The latter is trusted, and
// so shows that the test has the right names and words.
func impostors(t *testing.T, f func(t *testing.T, impostor remote, trusted bool)) {
	t.Run("another user", func(t *testing.T) { f(t, startAs(t, testenv.Spec{UID: stranger}), false) })
	t.Run("the same user", func(t *testing.T) { f(t, start(t), true) })
}

func TestFalseSignBringsAPlainServerNoByte(t *testing.T) {
	l, impostor := testnet.Listen(t, "tcp"), startAs(t, testenv.Spec{UID: stranger})
	impostor.do("hold-name", signOf(t, l))
	c := testnet.Dial(t, testnet.Auto, l.Addr().String())
	require.Equal(t, sdpnet.SHM, sdpnet.TransportOf(c), "the sign is not the right one")

	accepted := testnet.Accept(t, l)
	var in, out testnet.Stream
	reader := testnet.Go(func() error { return in.Drain(accepted) })
	var loot string
	testenv.Eventually(t, func() (err error) {
		require.NoError(t, out.Send(c, 1<<20, 10_000))
		loot, err = impostor.try("knock", meetingPlaceOf(c))
		return err
	})
	require.NoError(t, c.Close())
	require.Equal(t, io.EOF, reader.Wait(t))
	require.Equal(t, out.Offset, in.Offset)
	require.Equal(t, "0", loot)
}

func TestImpostorThatWaitsForTheAcceptor(t *testing.T) {
	impostors(t, func(t *testing.T, impostor remote, trusted bool) {
		server := start(t)
		c := testnet.Dial(t, testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
		impostor.do("offer", meetingPlaceOf(c))
		testenv.Eventually(t, func() error {
			require.NoError(t, testnet.RoundTrip(c, 1, 200_000))
			if impostor.do("callers") == "0" {
				return errors.New("the acceptor has not knocked")
			}
			return nil
		})
		require.Equal(t, trusted, impostor.do("loot") != "0")
		require.False(t, testnet.Moved(c))
		impostor.Kill()
		require.NoError(t, testnet.EchoUntilMoved(c))
	})
}

func TestImpostorThatKnocksAtTheDialer(t *testing.T) {
	impostors(t, func(t *testing.T, impostor remote, trusted bool) {
		server := start(t)
		address := server.do("listen", testnet.Auto, "127.0.0.1:0")
		defer testenv.SetMoves(testenv.Eager)()
		c := testnet.Dial(t, testnet.Auto, address)
		server.do("accept")
		var sent string
		testenv.Eventually(t, func() (err error) { sent, err = impostor.try("knock", meetingPlaceOf(c)); return err })
		require.Equal(t, trusted, sent != "0")
		server.do("echo")
		require.NoError(t, testnet.EchoUntilMoved(c))
	})
}

func TestSilentImpostorDelaysNoByte(t *testing.T) {
	server, impostor := start(t), startAs(t, testenv.Spec{UID: stranger})
	c := testnet.Dial(t, testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
	impostor.do("offer", meetingPlaceOf(c))
	impostor.Stop()
	for range 5 {
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(c, 1, 200_000) }))
		time.Sleep(10 * time.Millisecond)
	}
	require.False(t, testnet.Moved(c))
	require.NoError(t, testnet.Do(t, c.Close))
}
