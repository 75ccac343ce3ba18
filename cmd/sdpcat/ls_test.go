//go:build linux

package main

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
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

func listed(t *testing.T, ls *program) map[int]status.Process {
	byPID := map[int]status.Process{}
	for _, p := range decode[[]status.Process](t, ls.output()) {
		byPID[p.PID] = p
	}
	return byPID
}

// ls runs sdpcat ls in the test's network namespace.
func ls(t *testing.T, args ...string) *program {
	return sdpcat(t, append([]string{"ls", "-here"}, args...)...)
}

// connOf waits until the only connection of p passes check.
func connOf(t *testing.T, p *program, check func(status.Conn) bool) (c status.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		conns := listed(t, ls(t, "-json", "-process", fmt.Sprint(p.Process.Pid)))[p.Process.Pid].Conns
		if len(conns) != 1 || !check(conns[0]) {
			return fmt.Errorf("the connections are %+v", conns)
		}
		c = conns[0]
		return nil
	})
	return c
}

func TestLsShowsOtherProcesses(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		server := sdpcat(t, "-lkv", "-net", transport, anyPort(t, transport))
		server.keyboard()
		address := server.listening()
		c := dialOn(t, transport, address)
		say(t, c, "hello")
		await(t, &server.stdout, "hello")

		got := connOf(t, server, func(status.Conn) bool { return true })
		assert.Equal(t, []string{transport, transport, address, c.LocalAddr().String()}, []string{got.Transport.String(), got.Receiving.String(), got.Local, got.Remote})
		assert.EqualValues(t, 5, got.Counters.BytesReceived)

		path := transport
		if transport == "rdma" {
			path += ` \w+`
		}
		table := ls(t, "-process", fmt.Sprint(server.Process.Pid)).output()
		assert.Regexp(t, fmt.Sprintf(`(?m)^exe, pid %d, uid \d+, sdpnet \S+\n  listen +%s +%s +0\n  %s +%[2]s +\S+ +0 +0 +5$`,
			server.Process.Pid, address, transport, path), table)
	})
}

// ownConn returns what ls says of one of the test's connections.
func ownConn(t *testing.T, c net.Conn, flags ...string) (found status.Conn) {
	for _, conn := range listed(t, ls(t, append(flags, "-json", "-process", fmt.Sprint(os.Getpid()))...))[os.Getpid()].Conns {
		if conn.Local == c.LocalAddr().String() && conn.Remote == c.RemoteAddr().String() {
			return conn
		}
	}
	return found
}

func TestLsFollowsAStream(t *testing.T) {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	c, err := sdpnet.Dial("tcp", l.Addr().String())
	client, server := adopt(t, c, err), peer{t, l}.accept()
	port := portOf(l.Addr().String())

	say(t, client, "first")
	got := ownConn(t, server, "-p", port, "-net", "tcp")
	assert.Equal(t, "tcp>shm", pathOf(got))
	assert.Equal(t, 5, got.Unread)
	assert.Zero(t, ownConn(t, server, "-net", "shm"))
	assert.Zero(t, ownConn(t, server, "-p", "1"))
	hear(t, server, "first")

	for sdpnet.InfoOf(client).Receiving != sdpnet.SHM || sdpnet.InfoOf(client).Sending != sdpnet.SHM {
		say(t, client, ".")
		hear(t, server, ".")
		say(t, server, ".")
		hear(t, client, ".")
	}
	say(t, client, "on the link")
	got = ownConn(t, server, "-net", "shm")
	assert.Equal(t, "shm", pathOf(got))
	assert.Equal(t, 11, got.Unread)
	hear(t, server, "on the link")

	f, err := server.(interface{ File() (*os.File, error) }).File()
	require.NoError(t, err)
	f.Close()
	assert.Regexp(t, `(?s)\n  tcp\S* +`+l.Addr().String()+` [^\n]*\n +on tcp because .*moved to shm: the connection is in use.*moved to tcp: `,
		ls(t, "-v", "-p", port).output())

	direct := dialOn(t, "shm", l.Addr().String())
	say(t, peer{t, l}.accept(), "direct")
	assert.Equal(t, 6, ownConn(t, direct).Unread)
}

func TestLsKeepsUsersApart(t *testing.T) {
	isolate(t, true)
	assert.Equal(t, "[]\n", ls(t, "-json").output())

	const one, other = 65533, 65532
	servers := map[uint32]*program{}
	for _, uid := range []uint32{0, one, other} {
		servers[uid] = sdpcat(t, "-lv", "127.0.0.1", "0").as(uid)
		servers[uid].listening()
	}
	assert.Len(t, listed(t, ls(t, "-json")), 3, "root sees all")
	assert.Len(t, listed(t, ls(t, "-json", "-process", "exe")), 3)
	assert.Empty(t, listed(t, ls(t, "-json", "-process", "another")))

	require.NoError(t, servers[other].Process.Signal(syscall.SIGSTOP))
	testenv.Eventually(t, func() error {
		if table := ls(t, "-p", "1").output(); !strings.Contains(table, fmt.Sprintf("pid %d, uid %d: stopped\n", servers[other].Process.Pid, other)) {
			return errors.New(table)
		}
		return nil
	})
	own := listed(t, sdpcat(t, "ls", "-json").as(one))
	assert.Len(t, own, 1)
	assert.Equal(t, one, own[servers[one].Process.Pid].UID)
}

func TestRootSeesOtherNamespaces(t *testing.T) {
	isolate(t, true)
	// A PID namespace keeps the machine's other processes out of sight.
	p := sdpcat(t).inShell(`mount -t proc proc /proc || exit
		unshare -n "$0" -l 7000 &
		until "$0" ls | grep -q listen; do sleep 0.05; done
		"$0" ls; "$0" ls -here -json`)
	testenv.Program(t, "unshare")
	p.SysProcAttr.Cloneflags, p.SysProcAttr.Unshareflags = unix.CLONE_NEWPID, unix.CLONE_NEWNS
	assert.Regexp(t, `uid 0, net:\[\d+\], sdpnet \S+\n  listen +\S+:7000 .*\n\[\]\n$`, p.output())
}

func TestLsFitsTheScreen(t *testing.T) {
	const v4, v6 = "255.255.255.255:65535", "[2001:db8:1234:5678:9abc:def0:1234:5678]:65535"
	conn := func(addr string) status.Conn {
		c := status.Conn{Transport: config.RDMA, Sending: config.RDMA, Receiving: config.RDMA, Adapter: "mlx5_10", Local: addr, Remote: addr, Unread: 999_499}
		c.Counters.BytesSent, c.Counters.BytesReceived = math.MaxUint64, 9_949
		return c
	}
	stuck := conn(v6)
	stuck.Why = strings.Repeat("a long cause, ", 20)
	var out strings.Builder
	require.NoError(t, writeProcesses(&out, []status.Process{{
		Identity:  status.Identity{Command: "a\x1b[2J\nb" + strings.Repeat("é", 100)},
		Listeners: []status.Listener{{Addr: "c\td"}, {Addr: strings.Repeat("/path", 21)}},
		Conns:     []status.Conn{conn(v4), stuck},
	}}, true))
	for line := range strings.Lines(out.String()) {
		assert.LessOrEqual(t, utf8.RuneCountInString(line), screenWidth+1, line)
	}
	assert.Contains(t, out.String(), "  rdma mlx5_10   "+v4+" "+v4+"   999k   18E  9.9k\n")
	assert.Equal(t, 2, strings.Count(out.String(), v6))
	assert.Regexp(t, `(?s)a\?\[2J\?b.* c\?d `, out.String(), "control characters")
}

func TestStatsGiveCauses(t *testing.T) {
	statsOf := func(p *program, flags ...string) string {
		return sdpcat(t, append(flags, "-here", "-process", fmt.Sprint(p.Process.Pid))...).output()
	}
	server := sdpcat(t, "-lkvd", "127.0.0.1:0")
	address := server.listening()
	for range 3 {
		c := dialOn(t, "tcp", address)
		hearToEnd(t, c, "")
		c.Close()
	}
	assert.Regexp(t, `stayed on TCP +3\n +3  shm: the peer dialed without it`, statsOf(server, "stats"))
	all := decode[[]processStats](t, statsOf(server, "stats", "-json"))
	require.Len(t, all, 1)
	assert.Equal(t, []uint64{3}, slices.Collect(maps.Values(all[0].Stats.StayedOnTCP)))

	l := listenOn(t, "tcp")
	client := sdpcat(t, l.address()).with("SDPNET_STATS=1").start()
	l.accept()
	testenv.Eventually(t, func() error {
		if text := statsOf(client, "stats"); !strings.Contains(text, "1  shm: the listener does not offer shared memory") {
			return errors.New(text)
		}
		return nil
	})
}
