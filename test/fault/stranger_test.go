//go:build linux

package fault

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// These tests start a process, and have another user call at that process's Unix sockets,
// in a network namespace of their own.

// A pest holds what it has sent to other processes.
type pest struct {
	sink  net.Listener // which never accepts
	calls []int
}

// lingering returns a socket whose last close blocks until the pest has gone.
func (p *pest) lingering() (fd int, err error) {
	if p.sink == nil {
		if p.sink, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return -1, err
		}
	}
	if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return -1, err
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 128<<10),
		unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: p.sink.Addr().(*net.TCPAddr).Port}),
		unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 3600}))
	for full := err != nil; !full; {
		full = unix.Send(fd, make([]byte, 64<<10), unix.MSG_DONTWAIT) != nil
	}
	return fd, err
}

// call connects to a name n times. With "linger" it sends such a socket each time. The
// process there should be stopped meanwhile, so that its close is the last.
func (p *pest) call(name, how string, n int) error {
	for i := range n {
		c, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err == nil {
			p.calls = append(p.calls, c)
			err = unix.Connect(c, &unix.SockaddrUnix{Name: name})
		}
		if err == nil && how == "linger" {
			var fd int
			if fd, err = p.lingering(); err == nil {
				// One descriptor or several, with an ordinary byte or an urgent one.
				rights := unix.UnixRights(slices.Repeat([]int{fd}, 1+i%2)...)
				if i%3 != 2 || unix.Sendmsg(c, []byte{'s'}, rights, nil, unix.MSG_OOB) != nil {
					err = unix.Sendmsg(c, []byte{'s'}, rights, nil, 0)
				}
				unix.Close(fd)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// A yard is a network namespace with a pest in it.
type yard struct {
	*testenv.Network
	t    *testing.T
	pest remote
}

func newYard(t *testing.T) yard {
	y := yard{Network: testenv.NewNetwork(t), t: t}
	y.pest = y.start(testenv.Spec{UID: stranger})
	return y
}

func (y yard) start(spec testenv.Spec) (r remote) {
	y.Inside(func() { r = startAs(y.t, spec) })
	return r
}

// name returns the one stream socket's name that starts so.
func (y yard) name(prefix string) (name string) {
	testenv.Eventually(y.t, func() error {
		y.Inside(func() {
			table, err := os.ReadFile("/proc/thread-self/net/unix")
			require.NoError(y.t, err)
			for line := range strings.Lines(string(table)) {
				if f := strings.Fields(line); len(f) == 8 && f[3] == "00010000" && strings.HasPrefix(f[7], prefix) {
					name = f[7]
				}
			}
		})
		if name == "" {
			return fmt.Errorf("nothing listens at %s", prefix)
		}
		return nil
	})
	return name
}

// plague sends a process n descriptors whose close blocks, and waits until one does.
func (y yard) plague(victim remote, name string, n int) {
	victim.Stop()
	y.pest.do("call", name, "linger", n)
	victim.Continue()
	testenv.Eventually(y.t, func() error {
		if lingeringThreads(victim) == 0 {
			return errors.New("no close blocks, so nothing is tested")
		}
		return nil
	})
}

// lingeringThreads counts those of a process that are inside close.
func lingeringThreads(r remote) (n int) {
	for _, thread := range entriesOf(r, "task") {
		call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/syscall", r.PID(), thread.Name()))
		if strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_CLOSE, " ")) {
			n++
		}
	}
	return n
}

func entriesOf(r remote, folder string) []os.DirEntry {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/%s", r.PID(), folder))
	require.NoError(r.t, err)
	return entries
}

// requireUnharmed checks that a process has few threads and descriptors.
func requireUnharmed(t *testing.T, victim remote) {
	time.Sleep(200 * time.Millisecond) // for it to take in what it would
	require.LessOrEqual(t, lingeringThreads(victim), 4)
	require.Less(t, len(entriesOf(victim, "task")), 40)
	require.Less(t, len(entriesOf(victim, "fd")), 200)
}

func TestDescriptorsSentToARendezvousCostOnlyTheFastPath(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	server.do("limit", "descriptors", 1024)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	client := y.start(testenv.Spec{})
	client.do("dial", testnet.Auto, address)
	client.do("move-up")

	y.plague(server, y.name("@sdpnet/"), 300)
	requireUnharmed(t, server)
	client.do("round-trip", 200_000)
	y.start(testenv.Spec{}).do("visit", testnet.Auto, address)
	server.do("close-listener")
	address = server.serve(testnet.Auto, "127.0.0.1:0")
	client.do("visit", testnet.Auto, address)

	y.pest.Kill()
	y.start(testenv.Spec{}).reaches(testnet.Auto, address, "shm")
}

func TestDescriptorsSentToAWaitingDialerCostOnlyTheFastPath(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server, client := y.start(testenv.Spec{}), y.start(testenv.Spec{Env: []string{eager}})
	client.do("dial", testnet.Auto, server.do("listen", testnet.Auto, "127.0.0.1:0"))
	server.do("accept")
	y.plague(client, y.name("@sdpnet-anchor/"), 100)
	requireUnharmed(t, client)
	server.do("echo")
	client.do("round-trip", 200_000)
	client.do("close")
}

func TestDescriptorsSentToTheListingSocketHangNoClose(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	y.name("@sdpnet-ls/")
	var before []string
	y.Inside(func() { before = abstractNames(t, "@sdpnet-ls/") })
	client := y.start(testenv.Spec{})
	client.do("dial", testnet.Auto, address)
	client.do("move-up")
	var names []string
	testenv.Eventually(t, func() error {
		y.Inside(func() { names = abstractNames(t, "@sdpnet-ls/") })
		if names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(before, name) }); len(names) == 0 {
			return errors.New("the client has no listing socket")
		}
		return nil
	})
	y.plague(client, names[0], 40)
	for range 3 {
		client.do("round-trip", 1000)
		client.do("close")
		time.Sleep(100 * time.Millisecond)
		client.do("dial", testnet.Auto, address)
	}
	requireUnharmed(t, client)
}

func TestIdleTrunksLeaveAServerItsDescriptors(t *testing.T) {
	t.Parallel()
	y := newYard(t)
	server := y.start(testenv.Spec{})
	server.do("limit", "descriptors", 1024)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	name := y.name("@sdpnet/")
	require.Positive(t, number(y.pest.do("make-trunks", name, 600)), "the pest's trunks are not well made")
	y.pest.do("call", name, "idle", 600)
	requireUnharmed(t, server)
	client := y.start(testenv.Spec{})
	client.do("hold", testnet.Auto, address, 800)
	client.do("carry", 100)
	client.do("visit", "shm", address) // its own user is not charged for them
}

// makeTrunks makes as many of n trunks as the listener allows, and opens no link on them.
func (p *pest) makeTrunks(name string, n int) (made int) {
	loopback := netip.MustParseAddr("127.0.0.1")
	for range n {
		c, err := host.Here.DialUnix(name)
		if err != nil {
			continue
		}
		if trunk, _, err := shm.Connect(context.Background(), c, shm.Route{Source: loopback, Destination: loopback}, 0); err == nil {
			_, _ = trunk.Open() // with no request, so that only this end counts it
			made++
		}
	}
	return made
}
