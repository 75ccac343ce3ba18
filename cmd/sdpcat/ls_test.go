//go:build linux

package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/inspect"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// isolate puts the processes that this test starts in a new network namespace.
// The thread stays locked, so it ends with the test.
func isolate(t *testing.T, loopback bool) {
	testenv.NeedRoot(t, "make a network namespace")
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		testenv.Missing(t, "needs a network namespace: %v", err)
	}
	if !loopback {
		return
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	lo, err := unix.NewIfreq("lo")
	require.NoError(t, err)
	lo.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
	require.NoError(t, unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo))
}

func listed(t *testing.T, ls *program) map[int]inspect.Process {
	byPID := map[int]inspect.Process{}
	for _, p := range decode[[]inspect.Process](t, ls.output()) {
		byPID[p.PID] = p
	}
	return byPID
}

func TestLsShowsOtherProcesses(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		if transport == "shm" && os.Geteuid() == 0 {
			isolate(t, true)
		}
		server := sdpcat(t, "-lkv", "-net", transport, anyPort(t, transport))
		server.keyboard()
		address := server.listening()
		client := sdpcat(t, address)
		say(t, client.keyboard(), "hello")
		client.start()
		await(t, &server.stdout, "hello")

		all := listed(t, sdpcat(t, "ls", "-json"))
		s, c := all[server.Process.Pid], all[client.Process.Pid]
		assert.Equal(t, []inspect.Listener{{Addr: address, Transports: []string{transport}}}, s.Listeners)
		require.Len(t, s.Conns, 1)
		require.Len(t, c.Conns, 1)
		assert.Equal(t, []string{transport, address, s.Conns[0].Remote}, []string{c.Conns[0].Transport, c.Conns[0].Remote, c.Conns[0].Local})
		assert.EqualValues(t, 5, s.Conns[0].Counters.BytesReceived)

		table := sdpcat(t, "ls").output()
		assert.Regexp(t, fmt.Sprintf(`(?m)^%d .* listen +%s +%s `, s.PID, transport, address), table)
		assert.Regexp(t, fmt.Sprintf(`(?m)^%d .* open +%s +%s .* 0 B +5 B `, s.PID, transport, address), table)
	})
}

func TestLsKeepsUsersApart(t *testing.T) {
	isolate(t, true)
	assert.Equal(t, "[]\n", sdpcat(t, "ls", "-json").output())

	const one, other = 65533, 65532
	pids := map[uint32]int{}
	for _, uid := range []uint32{0, one, other} {
		server := sdpcat(t, "-lv", "127.0.0.1", "0").as(uid)
		server.listening()
		pids[uid] = server.Process.Pid
	}
	assert.Len(t, listed(t, sdpcat(t, "ls", "-json")), 3, "root sees all")
	own := listed(t, sdpcat(t, "ls", "-json").as(one))
	assert.Len(t, own, 1)
	assert.Equal(t, one, own[pids[one]].UID)
}

func TestLsPrintsNoControlCharacters(t *testing.T) {
	var out strings.Builder
	require.NoError(t, writeProcesses(&out, []inspect.Process{{Command: "a\x1b[2J\nb", Listeners: []inspect.Listener{{Addr: "c\td"}}}}))
	assert.Regexp(t, `a\?\[2J\?b .* c\?d `, out.String())
}
