//go:build linux

package fault

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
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

// meetingPlaceOf returns the name at which c's acceptor waits for it. Socket
// cookies count up, so any user can guess it.
func meetingPlaceOf(t *testing.T, c net.Conn) (name string) {
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		cookie, err := unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_COOKIE)
		require.NoError(t, err)
		name = fmt.Sprint("@sdpnet-anchor/", cookie)
	}))
	return name
}

// offerToAll waits at a name as an acceptor would, and counts what it is sent.
func offerToAll(name string) (*squatter, error) {
	l, err := net.Listen("unix", name)
	if err != nil {
		return nil, err
	}
	s := new(squatter)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = c.Write(append([]byte("sdpa"), make([]byte, 32)...))
			n, _ := c.Read(make([]byte, 4096))
			s.loot.Add(int64(n))
			s.callers.Add(1)
			c.Close()
		}
	}()
	return s, nil
}

// knock calls at a name as a dialer would, and returns how many bytes it is sent.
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
	impostor.do("offer", meetingPlaceOf(t, c))

	accepted := testnet.Accept(t, l)
	var in, out testnet.Stream
	reader := testnet.Go(func() error { return in.Drain(accepted) })
	testenv.Eventually(t, func() error {
		require.NoError(t, out.Send(c, 100_000, 10_000))
		if impostor.do("callers") == "0" || sdpnet.TransportOf(c) != sdpnet.TCP {
			return errors.New("the dialer has not turned the impostor down")
		}
		return nil
	})
	require.NoError(t, c.Close())
	require.Equal(t, io.EOF, reader.Wait(t))
	require.Equal(t, out.Offset, in.Offset)
	require.Equal(t, "0", impostor.do("loot"))
}

func TestImpostorThatWaitsForTheDialer(t *testing.T) {
	impostors(t, func(t *testing.T, impostor remote, trusted bool) {
		server := start(t)
		c := testnet.Dial(t, testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
		impostor.do("offer", meetingPlaceOf(t, c))
		testenv.Eventually(t, func() error {
			require.NoError(t, testnet.RoundTrip(c, 1, 200_000))
			if impostor.do("callers") == "0" {
				return errors.New("the dialer has not knocked")
			}
			return nil
		})
		require.Equal(t, trusted, impostor.do("loot") != "0")
		require.False(t, testnet.Moved(c))
		impostor.Kill()
		require.NoError(t, testnet.EchoUntilMoved(c))
	})
}

func TestImpostorThatKnocksAtTheAcceptor(t *testing.T) {
	impostors(t, func(t *testing.T, impostor remote, trusted bool) {
		server := startAs(t, testenv.Spec{Env: []string{eager}})
		c := testnet.Dial(t, testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
		var sent string
		testenv.Eventually(t, func() (err error) { sent, err = impostor.try("knock", meetingPlaceOf(t, c)); return err })
		require.Equal(t, trusted, sent != "0")
		require.NoError(t, testnet.EchoUntilMoved(c))
	})
}

func TestSilentImpostorDelaysNoByte(t *testing.T) {
	server, impostor := start(t), startAs(t, testenv.Spec{UID: stranger})
	c := testnet.Dial(t, testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
	impostor.do("offer", meetingPlaceOf(t, c))
	impostor.Stop()
	for range 5 {
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(c, 1, 200_000) }))
		time.Sleep(10 * time.Millisecond)
	}
	require.False(t, testnet.Moved(c))
	require.NoError(t, testnet.Do(t, c.Close))
}
