//go:build linux

package fault

import (
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

const noDescriptors = "too many open files|descriptors"

// bySpare runs f with each count of free descriptors, so that each step that
// needs one is in turn the step that fails.
func bySpare(t *testing.T, f func(t *testing.T, network string, spare int)) {
	t.Parallel()
	testenv.FastTransports(t, func(t *testing.T, network string) {
		for _, spare := range testenv.Scale([]int{0, 1, 2, 3, 4, 5, 6, 9}, []int{0, 1, 3, 9}) {
			t.Run(fmt.Sprint(spare), func(t *testing.T) {
				t.Parallel()
				f(t, network, spare)
			})
		}
	})
}

// recovers waits until r reaches an echo server on network.
func (r remote) recovers(network, address string) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error { _, err := r.try("visit", network, address); return err })
}

func TestDialerOutOfDescriptors(t *testing.T) {
	bySpare(t, func(t *testing.T, network string, spare int) {
		address := start(t).serve(testnet.Auto, testnet.AnyPort(t, network))
		p := start(t)
		p.do("exhaust", spare)
		if _, err := p.try("visit", testnet.Auto, address); spare > 0 {
			require.NoError(t, err, "one descriptor is enough for TCP")
		} else {
			require.ErrorContains(t, err, "too many open files")
		}
		if _, err := p.try("visit", network, address); err != nil {
			require.Regexp(t, noDescriptors, err.Error())
		}
		p.do("relieve")
		p.recovers(network, address)
		p.reaches(testnet.Auto, address, "shm")
		require.Empty(t, p.Stderr(), "the library prints nothing")
	})
}

// Only for this user must a dialer read a file, to tell it from those that are not mapped.
func TestShortageIsNotTakenForAnUnmappedUser(t *testing.T) {
	testenv.NeedRoot(t, "run as another user")
	nobody := testenv.Spec{UID: 65534}
	address := startAs(t, nobody).serve(testnet.Auto, "127.0.0.1:0")
	for spare := range 5 {
		p := startAs(t, nobody)
		p.do("exhaust", spare)
		if _, err := p.try("visit", "shm", address); err != nil {
			require.Regexp(t, noDescriptors, err.Error())
		}
		p.do("relieve")
		p.do("visit", "shm", address)
	}
}

func TestListenerOutOfDescriptors(t *testing.T) {
	bySpare(t, func(t *testing.T, network string, spare int) {
		server, client := start(t), start(t)
		address := server.serve(testnet.Auto, testnet.AnyPort(t, network))
		server.do("exhaust", spare)
		client.do("dial", testnet.Hasty, address) // as on TCP, it waits in the backlog
		client.do("close")
		if spare > 0 {
			client.do("visit", testnet.Hasty, address)
		}
		server.do("relieve")
		client.recovers(network, address)
		client.reaches(testnet.Auto, address, "shm")
	})
}

func TestListenOutOfDescriptors(t *testing.T) {
	bySpare(t, func(t *testing.T, network string, spare int) {
		server := start(t)
		server.do("listen", "tcp", testnet.AnyPort(t, network)) // package net reads its limits once
		server.do("exhaust", spare)
		if _, err := server.try("listen", network, testnet.AnyPort(t, network)); err != nil {
			require.Regexp(t, noDescriptors, err.Error())
		} else {
			server.do("close-listener")
		}
		address, err := server.try("listen", testnet.Auto, testnet.AnyPort(t, network))
		if spare == 0 {
			require.ErrorContains(t, err, "too many open files")
			return
		}
		require.NoError(t, err, "one descriptor is enough for TCP")
		server.do("relieve")
		server.do("serve")
		start(t).recovers(network, address)
	})
}

// Connections that exist go on, and new ones work or name the cause, when a
// busy pair of processes runs out of descriptors and needs another segment.
func TestGrowthOutOfDescriptors(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side, func(t *testing.T) {
			server, client := start(t), start(t)
			address := server.serve("shm", "127.0.0.1:0")
			client.do("hold", "shm", address, 1)
			short := map[string]remote{"dialer": client, "listener": server}[side]
			short.do("exhaust", 0)
			if _, err := client.try("hold", "shm", address, 600); err != nil {
				require.Regexp(t, noDescriptors, err.Error())
			}
			client.do("carry", 10_000)
			short.do("relieve")
			client.recovers("shm", address)
			client.do("hold", "shm", address, 600)
		})
	}
}

// Under a sandbox's rules, or a limit on the size of files, a connection works
// on shared memory or says why it is on TCP.
func TestRestrictedProcess(t *testing.T) {
	for _, c := range []struct {
		command []any
		cause   string
	}{
		{[]any{"deny", "memfd"}, "memfd|memory"},
		{[]any{"deny", "netlink"}, "netlink"},
		{[]any{"deny", "unix"}, "not permitted"},
		{[]any{"limit-files"}, "file too large|memory"},
	} {
		t.Run(strings.TrimSpace(fmt.Sprintln(c.command...)), func(t *testing.T) {
			if runtime.GOARCH == "386" {
				t.Skip("386 makes sockets through socketcall, which the filter does not know")
			}
			fellBack := false
			for _, side := range []string{"dialer", "listener"} {
				server, client := start(t), start(t)
				restricted := map[string]remote{"dialer": client, "listener": server}[side]
				restricted.do(c.command...)
				address := server.do("listen", testnet.Auto, "127.0.0.1:0")
				client.do("dial", testnet.Auto, address)
				server.do("accept")
				server.do("echo")
				server.do("serve")
				path := client.do("decide")
				t.Log(side, path)
				if path == "shm" {
					continue
				}
				fellBack = true
				require.Contains(t, path, "tcp because ")
				_, err := client.try("visit", "shm", address)
				if side == "listener" {
					// A listener that cannot even be called tells only its own program.
					path += server.do("path")
					if _, own := server.try("listen", "shm", "127.0.0.1:0"); own != nil {
						err = own
					}
				}
				require.Regexp(t, c.cause, path)
				if side == "dialer" || c.cause != "netlink" { // only an anchored listener asks the kernel
					require.Error(t, err)
					require.Regexp(t, c.cause, err.Error())
				}
				if c.command[0] != "deny" {
					restricted.do("relieve")
					client.reaches(testnet.Auto, address, "shm")
				}
			}
			require.True(t, fellBack, "the restriction had no effect, so nothing was tested")
		})
	}
}

func TestFullBacklog(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, network string) {
		l, err := (&sdpnet.ListenConfig{Backlog: 3}).Listen(t.Context(), "tcp", testnet.AnyPort(t, network))
		require.NoError(t, err)
		defer l.Close()
		address := l.Addr().String()
		for range 3 {
			testnet.Dial(t, network, address)
		}
		_, err = testnet.DialTo(network, address)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "backlog")
		anchored := testnet.Dial(t, "anchored-"+network, address) // it waits in the kernel's queue

		go testnet.ServeEcho(l)
		require.NoError(t, testnet.Do(t, func() error { return testnet.EchoUntilMoved(anchored) }))
		testenv.Eventually(t, func() error { _, err := visit(network, address); return err })
	})
}
