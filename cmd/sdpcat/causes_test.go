//go:build linux

package main

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestCausesUnderGVisor(t *testing.T) {
	if testenv.Slow() || testenv.Race {
		t.Skip("gVisor would run inside an emulator, or under the race detector")
	}
	isolate(t, false)
	testenv.Program(t, "runsc")
	p := sdpcat(t, t.TempDir()).inShell(`exec runsc --root "$1" --network=none --ignore-cgroups do sh -c '
		export ` + asSdpcat + `=1
		"$0" -lv 127.0.0.1 9000 </dev/null 2>&1 | sed s/^/server:/ &
		until said=$(echo hello | "$0" -v 127.0.0.1 9000 2>&1); do sleep 0.1; done
		echo "$said" | sed s/^/client:/
		wait
		"$0" doctor' "$0"`)
	p.status()
	said := p.stdout.String()
	assert.Contains(t, said, "server:hello")
	for _, where := range []string{"server:sdpcat: passed over shm:", "client:sdpcat: passed over shm:", "fail +shared memory"} {
		assert.Regexp(t, where+" +the kernel gives no socket diagnostics", said)
	}
	assert.Contains(t, said, "virt_sandbox_use_netlink")
	assert.NotContains(t, said, "bound to a device")
}

func TestCauseOfFastOpen(t *testing.T) {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	d := sdpnet.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			require.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1))
			// With no cookie to fetch first, connect returns before the other end exists.
			require.NoError(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_FASTOPEN_NO_COOKIE, 1))
		})
	}}
	c, err := d.Dial("tcp", l.Addr().String())
	client := adopt(t, c, err)
	causes := fmt.Sprint(sdpnet.InfoOf(client).PassedOver)
	assert.Contains(t, causes, "Fast Open")
	assert.NotContains(t, causes, "NAT")
	say(t, client, "hello")
	hear(t, peer{t, l}.accept(), "hello")
}
