//go:build linux

package fault

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

const containerNamespaces = syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS

// container starts a process of user uid with namespaces of its own, and an
// empty root that has only the volume, if any.
func container(t *testing.T, uid int, more uintptr, volume ...any) remote {
	t.Helper()
	r := startAs(t, testenv.Spec{Namespaces: containerNamespaces | more})
	r.do(append([]any{"isolate", t.TempDir()}, volume...)...)
	r.do("setuid", uid)
	require.Equal(t, "1", r.do("pid"))
	return r
}

func TestPodSharesOnlyTheNetwork(t *testing.T) {
	server, client := container(t, stranger, 0), container(t, otherStranger, 0)
	address := server.serve(testnet.Auto, "127.0.0.1:0")
	client.reaches(testnet.Auto, address, "shm")
	client.do("hold", "shm", address, 100)
	client.do("carry", 300_000)

	// Every container's first process is number 1, yet each is a peer of its own.
	second := container(t, otherStranger, 0)
	second.do("hold", "shm", address, 100)
	client.Kill()
	second.do("carry", 1000)
	server.Kill()
	_, err := second.try("carry", 1)
	require.Regexp(t, "EOF|reset|broken pipe", err)
}

func TestUserNamespaces(t *testing.T) {
	inside := func(uid int) testenv.Spec {
		return testenv.Spec{UID: uid, Namespaces: containerNamespaces | syscall.CLONE_NEWUSER}
	}
	for _, c := range []struct {
		name           string
		server, client testenv.Spec
		want           string
	}{
		{"dialer's user unmapped for the listener", inside(stranger), testenv.Spec{}, "tcp because "},
		{"listener inside, with the dialer's user", inside(stranger), testenv.Spec{UID: stranger}, "shm"},
		{"one user in two namespaces", inside(stranger), inside(stranger), "shm"},
		{"listener's user unmapped for the dialer", testenv.Spec{}, inside(stranger), "tcp because "},
	} {
		t.Run(c.name, func(t *testing.T) {
			address := startAs(t, c.server).serve(testnet.Auto, "127.0.0.1:0")
			startAs(t, c.client).reaches(testnet.Auto, address, c.want)
		})
	}
}

func TestOtherNetworkNamespaceIsAnotherHost(t *testing.T) {
	address := start(t).serve(testnet.Auto, "127.0.0.1:0")
	inner := startAs(t, testenv.Spec{Namespaces: syscall.CLONE_NEWNET})
	_, err := inner.try("visit", testnet.Auto, address)
	require.ErrorContains(t, err, "network is unreachable")
	inner.do("loopback")
	_, err = inner.try("visit", testnet.Auto, address)
	require.ErrorContains(t, err, "connection refused")

	// A wildcard listener takes no dial that is meant for another host. This
	// namespace has no route to one.
	_, port, err := net.SplitHostPort(inner.serve(testnet.Auto, ":0"))
	require.NoError(t, err)
	inner.reaches(testnet.Auto, "127.0.0.1:"+port, "shm")
	_, err = inner.try("visit", testnet.Auto, "203.0.113.9:"+port)
	require.ErrorContains(t, err, "network is unreachable")
}

// Container tools move one thread into a namespace and make sockets there.
// What the process has learned in one namespace must not leak into the other.
func TestThreadInAnotherNetworkNamespace(t *testing.T) {
	testenv.NeedRoot(t, "create a network namespace")
	outer := start(t)
	address := outer.serve(testnet.Auto, "127.0.0.1:0")
	kept := testnet.Dial(t, "shm", address)
	require.NoError(t, testnet.RoundTrip(kept, 1, 10))

	var inner net.Listener
	require.NoError(t, testnet.Do(t, func() (err error) {
		runtime.LockOSThread() // the thread ends with this goroutine
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		if err := testenv.LoopbackUp(); err != nil {
			return err
		}
		if path, err := visit(testnet.Auto, address); !errors.Is(err, syscall.ECONNREFUSED) {
			return fmt.Errorf("the dial was not refused: it gave %q and %s", path, fmt.Sprint(err))
		}
		if inner, err = sdpnet.Listen("tcp", address); err != nil {
			return err
		}
		go testnet.ServeEcho(inner)
		_, err = visit(testnet.Auto, address)
		return err
	}))
	defer inner.Close()
	require.Equal(t, "1", outer.do("accepted"))
	_, err := visit("shm", address)
	require.NoError(t, err)
	require.Equal(t, "2", outer.do("accepted"))
}

func TestContainersShareOnlyAVolume(t *testing.T) {
	volume := t.TempDir()
	require.NoError(t, os.Chmod(volume, 0o777))
	const inside = "/volume/app.sock"
	outside := filepath.Join(volume, "app.sock")
	apart := func(uid int) remote { return container(t, uid, syscall.CLONE_NEWNET, volume) }
	server, owner, other := apart(stranger), apart(stranger), apart(otherStranger)
	server.serve(upgradedUnix, inside)

	t.Log("the owner gets shared memory, and plain clients are served")
	require.NoError(t, os.Chmod(outside, 0o600))
	require.Equal(t, "shm", owner.do("visit", upgradedUnix, inside))
	require.Equal(t, "other", owner.do("visit", "unix", inside))
	owner.do("hold", upgradedUnix, inside, 20)
	owner.do("carry", 300_000)

	t.Log("the socket file's mode decides, also for a dialer that was let in before")
	for range 2 {
		require.NoError(t, os.Chmod(outside, 0o600))
		_, err := other.try("visit", upgradedUnix, inside)
		require.ErrorContains(t, err, "permission denied")
		require.NoError(t, os.Chmod(outside, 0o666))
		require.Equal(t, "shm", other.do("visit", upgradedUnix, inside))
	}
	require.Equal(t, "24", server.do("accepted"), "the upgrade shows the server no connection of its own")

	t.Log("a killed server is found out, and its successor reached")
	server.Kill()
	_, err := owner.try("carry", 1)
	require.Regexp(t, "EOF|reset|broken pipe", err)
	_, err = owner.try("visit", upgradedUnix, inside)
	require.ErrorContains(t, err, "connection refused")
	require.NoError(t, os.Remove(outside))
	server = apart(stranger)
	server.serve(upgradedUnix, inside)
	require.Equal(t, "shm", owner.do("visit", upgradedUnix, inside))

	t.Log("Close leaves nothing on the volume")
	server.do("close-listener")
	left, err := os.ReadDir(volume)
	require.NoError(t, err)
	require.Empty(t, left)
	_, err = owner.try("visit", upgradedUnix, inside)
	require.ErrorContains(t, err, "no such file")

	t.Log("a plain server sees no byte of ours")
	server.serve("unix", inside)
	require.Contains(t, owner.do("visit", upgradedUnix, inside), "other")
	require.Equal(t, "2", server.do("accepted"))
}

// A plain server has replaced ours at the path, while ours still runs.
func TestReplacedSocketFileLeadsToTheNewServer(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	old, successor, client := start(t), start(t), start(t)
	old.serve(upgradedUnix, path)
	client.do("hold", upgradedUnix, path, 1)
	require.NoError(t, os.Remove(path))
	successor.serve("unix", path)
	require.Contains(t, client.do("visit", upgradedUnix, path), "other")
	require.Equal(t, "1", successor.do("accepted"))
	client.do("carry", 1000)
}
