//go:build linux

package fault

import (
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A squatter holds a rendezvous name, and counts the bytes sent to it.
type squatter struct{ loot, callers atomic.Int64 }

func squat(network, name string) (*squatter, error) {
	l, err := net.Listen(network, name)
	if err != nil {
		return nil, err
	}
	s := new(squatter)
	go func() {
		// One at a time, and it hangs up on the first bytes.
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			n, _ := c.Read(make([]byte, 4096))
			s.loot.Add(int64(n))
			c.Close()
		}
	}()
	return s, nil
}

func inodeOf(t *testing.T, l net.Listener) string {
	t.Helper()
	info, err := inheritable(t, l)[0].Stat()
	require.NoError(t, err)
	return fmt.Sprint(info.Sys().(*syscall.Stat_t).Ino)
}

// rendezvousOf returns the Unix network and name at which dialers look for l.
// It learns their form as any user could, from a listener of its own.
func rendezvousOf(t *testing.T, l net.Listener) (network, name string) {
	t.Helper()
	model := testnet.Listen(t, "shm")
	inode := inodeOf(t, model)
	// The table is no snapshot: a row is missed if others go while it is read.
	testenv.Eventually(t, func() error {
		// /proc/net is the main thread's, which another test may have moved for good.
		table, err := os.ReadFile("/proc/thread-self/net/unix")
		require.NoError(t, err)
		for line := range strings.Lines(string(table)) {
			if f := strings.Fields(line); len(f) == 8 && strings.HasPrefix(f[7], "@") && strings.HasSuffix(f[7], inode) {
				network = map[string]string{"0001": "unix", "0005": "unixpacket"}[f[4]]
				name = strings.TrimSuffix(f[7], inode) + inodeOf(t, l)
				return nil
			}
		}
		return fmt.Errorf("no abstract socket is named after inode %s", inode)
	})
	return network, name
}

const stranger, otherStranger = 54321, 54322

func TestSquatterOnRendezvousGetsNothing(t *testing.T) {
	for _, c := range []struct {
		name             string
		squatter, dialer testenv.Spec
		trusted          bool
	}{
		// This case shows that the name is the right one.
		{name: "the port's own user", trusted: true},
		{name: "nobody", squatter: testenv.Spec{UID: testenv.Nobody}},
		{name: "the dialer's user", squatter: testenv.Spec{UID: stranger}, dialer: testenv.Spec{UID: stranger}},
		{
			name:     "both users unmapped for the dialer",
			squatter: testenv.Spec{UID: stranger},
			dialer:   testenv.Spec{UID: otherStranger, Namespaces: syscall.CLONE_NEWUSER},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := testnet.Listen(t, "tcp")
			network, name := rendezvousOf(t, l)
			go testnet.ServeEcho(l)
			squatter, dialer := startAs(t, c.squatter), startAs(t, c.dialer)
			squatter.do("squat", network, name)

			if !c.trusted {
				require.Contains(t, dialer.do("visit", testnet.Auto, l.Addr()), "tcp because ")
			}
			_, refusal := dialer.try("visit", "shm", l.Addr())
			require.Error(t, refusal)

			// Once the squatter has hung up on this byte, it has counted all before it.
			marker, err := net.Dial(network, name)
			require.NoError(t, err)
			defer marker.Close()
			require.Error(t, testnet.Do(t, func() error { return testnet.RoundTrip(marker, 0, 1) }))
			if loot := number(squatter.do("loot")) - 1; c.trusted {
				require.Positive(t, loot)
			} else {
				require.Zero(t, loot)
				require.Regexp(t, "user|uid", refusal)
			}
		})
	}
}

func TestListenerOutlastsSquatter(t *testing.T) {
	t.Parallel()
	plain := testnet.Listen(t, "tcp").(*net.TCPListener)
	network, name := rendezvousOf(t, plain)
	squatter, dialer := startAs(t, testenv.Spec{UID: testenv.Nobody}), start(t)
	squatter.do("squat", network, name)

	l, err := sdpnet.Upgrade(plain)
	require.NoError(t, err)
	defer l.Close()
	go testnet.ServeEcho(l)
	dialer.reaches(testnet.Auto, l.Addr().String(), "shm") // which does not need that name
	_, err = dialer.try("visit", "shm", l.Addr())
	require.Error(t, err)
	require.Equal(t, "0", squatter.do("loot"))
	squatter.Kill()
	dialer.recovers("shm", l.Addr().String())
}

func TestSharedMemoryBetweenUsers(t *testing.T) {
	for _, users := range [][2]int{{0, stranger}, {stranger, 0}, {stranger, otherStranger}, {testenv.Nobody, stranger}} {
		address := startAs(t, testenv.Spec{UID: users[0]}).serve(testnet.Auto, "127.0.0.1:0")
		startAs(t, testenv.Spec{UID: users[1]}).reaches(testnet.Auto, address, "shm")
	}
}

// Servers bind as root and then give it up.
func TestListenerThatDropsRoot(t *testing.T) {
	testenv.NeedRoot(t, "give it up")
	server := start(t)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	server.do("setuid", stranger)
	start(t).reaches(testnet.Auto, address, "shm")
}
