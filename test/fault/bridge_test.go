//go:build linux

package fault

import (
	"errors"
	"fmt"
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
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A node is a host of containers. It has the bridges br1 and br2, for 10.88.1.0/24
// and 10.88.2.0/24, routes between them, and has no other link.
type node struct {
	*testenv.Network
	t         testing.TB
	directory string
}

func sharedDirectory(t testing.TB) string {
	directory := t.TempDir()
	require.NoError(t, os.Chmod(directory, 0o777))
	return directory
}

func newNode(t testing.TB, directory string) node {
	n := node{testenv.NewNetwork(t), t, directory}
	for bridge := 1; bridge <= 2; bridge++ {
		n.Run("ip -batch -", `link add br%[1]d up type bridge
			address add 10.88.%[1]d.1/24 dev br%[1]d`, bridge)
	}
	sysctl(t, n.Network, "ipv4/ip_forward", "1")
	return n
}

func sysctl(t testing.TB, network *testenv.Network, name, value string) {
	network.Inside(func() { require.NoError(t, os.WriteFile("/proc/sys/net/"+name, []byte(value), 0)) })
}

// A pod is a network namespace on one of a node's bridges.
type pod struct {
	*testenv.Network
	node    node
	ip, ip6 string
}

func (n node) pod(bridge, host int) pod {
	p := pod{testenv.NewNetwork(n.t), n, fmt.Sprintf("10.88.%d.%d", bridge, host), fmt.Sprintf("fd88:%d::%d", bridge, host)}
	n.Run("ip -batch -", "link add pod%[1]d-%[2]d up master br%[1]d type veth peer eth0 netns %[3]s", bridge, host, p.Path())
	p.Run("ip -batch -", `link set eth0 up
		address add %s/24 dev eth0
		address add %s/64 dev eth0 nodad
		route add default via 10.88.%d.1`, p.ip, p.ip6, bridge)
	return p
}

// start runs a container of user uid, which has the node's directory as /volume.
func (p pod) start(uid int, env ...string) (r remote) {
	t := p.node.t
	t.Helper()
	env = append([]string{"SDPNET_RENDEZVOUS=/volume"}, env...)
	p.Inside(func() { r = startAs(t, testenv.Spec{Namespaces: containerNamespaces, Env: env}) })
	r.do("isolate", t.TempDir(), p.node.directory)
	r.do("mount-proc")
	r.do("setuid", uid)
	return r
}

func (p pod) serve(uid int, network string, env ...string) (server remote, address string) {
	server = p.start(uid, env...)
	return server, net.JoinHostPort(p.ip, portOf(server.serve(network, ":0")))
}

const noRendezvous = "SDPNET_RENDEZVOUS="

// staysOnTCP uses a new connection for long enough to move, and checks that it
// has not. It returns the reason.
func (r remote) staysOnTCP(network, address string) string {
	r.t.Helper()
	r.do("dial", network, address)
	for range 5 {
		r.do("round-trip", 100)
		r.do("round-trip", 200_000)
		time.Sleep(10 * time.Millisecond)
	}
	require.Equal(r.t, "tcp", r.do("sending"))
	path := r.do("path")
	require.True(r.t, onTransport(path, "tcp"), path)
	r.do("close")
	return path
}

func (n node) entries() (names []string) {
	entries, err := os.ReadDir(n.directory)
	require.NoError(n.t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func (n node) awaitEmptyDirectory() {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if left := n.entries(); len(left) > 0 {
			return fmt.Errorf("the directory holds %v", left)
		}
		return nil
	})
}

func TestContainersOnABridge(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	here, there := n.pod(1, 2), n.pod(1, 3)
	for _, users := range [][2]int{{0, 0}, {stranger, stranger}, {stranger, otherStranger}, {0, stranger}, {stranger, 0}} {
		server, address := there.serve(users[0], testnet.Auto)
		client := here.start(users[1])
		for _, address := range []string{address, net.JoinHostPort(there.ip6, portOf(address))} {
			require.Equal(t, "shm", client.do("stay", testnet.Auto, address), "users %v", users)
			require.Equal(t, "shm", client.do("visit", testnet.Auto, address), "a peer that has shared memory is known at once")
		}
		require.Equal(t, "4", server.do("accepted"))
	}
	n.awaitEmptyDirectory()
}

func TestContainerThatOnlyReceives(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	client, server := n.pod(1, 2).start(stranger, eager), n.pod(1, 3).start(stranger, eager, longTimeout)
	client.do("dial", testnet.Auto, server.do("listen", testnet.Auto, "10.88.1.3:0"))
	server.Send("accept-and-half-close")
	_, err := server.answer()
	require.NoError(t, err)
	testenv.Eventually(t, func() error {
		client.do("send", 1000)
		if server.do("receive", 1000); client.do("sending") != "shm" {
			return fmt.Errorf("the path is %s", client.do("path"))
		}
		return nil
	})
	require.Equal(t, "0", client.do("drain"))
}

func TestRendezvousOption(t *testing.T) {
	n := newNode(t, sharedDirectory(t))
	options := sdpnet.Options{Rendezvous: n.directory}
	var l net.Listener
	var c net.Conn
	var err error
	n.pod(1, 3).Inside(func() { l, err = (&sdpnet.ListenConfig{Options: options}).Listen(t.Context(), "tcp", "10.88.1.3:0") })
	require.NoError(t, err)
	defer l.Close()
	go testnet.ServeEcho(l)
	n.pod(1, 2).Inside(func() { c, err = (&sdpnet.Dialer{Options: options}).Dial("tcp", l.Addr().String()) })
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, testnet.EchoUntilMoved(c))
}

func TestContainersShareOneTrunk(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	const size = 200
	_, address := n.pod(1, 3).serve(stranger, testnet.Auto)
	c := crowd{client: n.pod(1, 2).start(otherStranger), size: size}
	before := c.client.baseline(testnet.Auto, address)
	c.client.hold(testnet.Auto, address, size)
	c.moveUp(t)
	require.Less(t, c.client.usage().Descriptors-before.Descriptors, size+20)
	c.client.do("carry", 100_000)
	c.client.do("drop")
	c.client.returnsTo(before)
}

func TestContainerBehindAServiceAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	client, there := n.pod(1, 2).start(stranger), n.pod(2, 2)
	backend, address := there.serve(otherStranger, testnet.Auto)
	bystander := there.start(otherStranger)
	bystander.serve(testnet.Auto, ":8443")
	n.Run("nft -f -", `table ip services {
		chain in { type nat hook prerouting priority -100; ip daddr { 10.96.0.10, 10.96.0.11 } tcp dport 8443 dnat to %s; }
		chain out { type nat hook postrouting priority 100; ct original ip daddr 10.96.0.11 masquerade; }
	}`, address)
	require.Equal(t, "shm", client.do("stay", testnet.Auto, "10.96.0.10:8443"))
	client.staysOnTCP(testnet.Auto, "10.96.0.11:8443") // which hides the client's address
	require.Equal(t, "2", backend.do("accepted"))
	require.Equal(t, "0", bystander.do("accepted"))
}

func TestRuleBetweenContainers(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	server, address := n.pod(2, 2).serve(stranger, testnet.Auto)
	denied := n.pod(1, 2)
	known := denied.start(stranger)
	known.do("dial", testnet.Auto, address)
	known.do("move-up")
	n.Run("nft -f -", `table ip rules {
		chain through { type filter hook forward priority 0; ip saddr %s tcp flags syn reject with tcp reset; }
	}`, denied.ip)
	for _, client := range []remote{known, denied.start(0)} {
		_, err := client.try("dial", testnet.Auto, address)
		require.ErrorContains(t, err, "connection refused")
		_, err = client.try("dial", "shm", address)
		require.Error(t, err)
	}
	require.Equal(t, "shm", n.pod(1, 3).start(stranger).do("stay", testnet.Auto, address))
	require.Equal(t, "2", server.do("accepted"))
}

// The two connections have the same addresses and ports, and one directory.
func TestTwoNetworksWithTheSameAddresses(t *testing.T) {
	t.Parallel()
	directory := sharedDirectory(t)
	const address = "10.88.1.3:8443"
	pair := func(env ...string) (client, server remote) {
		n := newNode(t, directory)
		here := n.pod(1, 2)
		sysctl(t, here.Network, "ipv4/ip_local_port_range", "40000 40000")
		client, server = here.start(stranger, env...), n.pod(1, 3).start(stranger, eager)
		server.do("listen", testnet.Auto, address)
		client.do("dial", testnet.Auto, address)
		return client, server
	}
	echo := func(server remote) { server.do("accept"); server.do("echo") }

	first, firstServer := pair(eager)
	node{t: t, directory: directory}.awaitName("10.88.1.2:40000")

	t.Log("a plain client is not taken for the dialer that waits under its address")
	plain, plainServer := pair("SDPNET_TRANSPORTS=tcp")
	echo(plainServer)
	plain.do("round-trip", 200_000)

	t.Log("a second dialer under that address stays on TCP, and is not greeted in the first one's place")
	second, secondServer := pair(eager)
	echo(secondServer)
	for range 10 {
		second.do("round-trip", 200_000)
	}
	require.Equal(t, "tcp", first.do("sending"))

	echo(firstServer)
	first.do("move-up")
	firstServer.Kill()
	second.do("round-trip", 200_000)
	_, err := first.try("round-trip", 100)
	require.Error(t, err)
}

// awaitName waits until the directory has that name.
func (n node) awaitName(name string) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if names := n.entries(); !slices.Contains(names, name) {
			return fmt.Errorf("the directory holds %v, and not %s", names, name)
		}
		return nil
	})
}

// socketFileOf returns the name at which a client's connection waits, as its claim gives it.
func (n node) socketFileOf(client remote) string {
	name, err := os.Readlink(filepath.Join(n.directory, client.do("local")))
	require.NoError(n.t, err)
	return name
}

func TestContainersThatDoNotBothShare(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	here, there := n.pod(1, 2), n.pod(1, 3)
	client := here.start(stranger)

	t.Log("a plain server")
	_, address := there.serve(stranger, "tcp")
	client.staysOnTCP(testnet.Auto, address)
	client.do("dial", testnet.Auto, address)
	require.Equal(t, "*net.TCPConn", client.do("type"), "the server is known to be plain")

	t.Log("a server that has no directory, or another one")
	for _, env := range []string{noRendezvous, "SDPNET_RENDEZVOUS=/"} {
		_, address = there.serve(0, testnet.Auto, env)
		require.Contains(t, client.staysOnTCP(testnet.Auto, address), "tcp because ")
	}

	t.Log("a plain client, and one that has no directory")
	server := there.start(stranger)
	address = server.do("listen", testnet.Auto, there.ip+":0")
	for network, client := range map[string]remote{"tcp": client, testnet.Auto: here.start(stranger, noRendezvous)} {
		client.do("dial", network, address)
		server.do("accept")
		require.Equal(t, "*net.TCPConn", server.do("type"))
	}

	t.Log("a directory that the dialer cannot write")
	server.do("serve")
	require.NoError(t, os.Chmod(n.directory, 0o755))
	require.Contains(t, here.start(stranger, eager).staysOnTCP(testnet.Auto, address), "permission denied")
}

func TestKilledContainersDoNotFillTheDirectory(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	here, server := n.pod(1, 2), n.pod(1, 3).start(stranger)
	address := server.do("listen", testnet.Auto, "10.88.1.3:0")
	for i := range 5 { // each dies while it waits for the server
		client := here.start(otherStranger+i, eager)
		client.do("dial", testnet.Auto, address)
		n.awaitName(n.socketFileOf(client))
		client.Release()
	}
	t.Log("what no server clears away is swept once it is old")
	longAgo := unix.NsecToTimeval(time.Now().Add(-2 * time.Hour).UnixNano())
	old := filepath.Join(n.directory, "10.88.1.9:40000")
	require.NoError(t, errors.Join(os.Symlink("token", old), unix.Lutimes(old, []unix.Timeval{longAgo, longAgo})))
	server.do("serve")
	require.Equal(t, "shm", here.start(stranger).do("stay", testnet.Auto, address))
	n.awaitEmptyDirectory()
}

func TestKillContainerInTransfer(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	here, there := n.pod(1, 2), n.pod(1, 3)
	for range rounds(5) {
		testenv.NeedRandomMoves(t)
		server, address := there.serve(stranger, testnet.Auto, restless)
		client := here.start(otherStranger, restless)
		client.do("dial", testnet.Auto, address)
		client.do("round-trip", 20<<20)
		client.Send("round-trip", 1<<30)
		moment()
		server.Signal(syscall.SIGKILL)
		_, err := client.answer()
		require.Regexp(t, "EOF|reset|broken pipe", err)
		client.Release()
	}
}
