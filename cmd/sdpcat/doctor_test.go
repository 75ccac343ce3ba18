//go:build linux

package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// examine runs a doctor to the status that is wanted.
func examine(t *testing.T, p *program, want int) doctorReport {
	t.Helper()
	p.Args = append(p.Args, "-json", "-w", testenv.Patience().String())
	assert.Equal(t, want, p.status(), &p.stdout)
	return decode[doctorReport](t, p.stdout.String())
}

// expect matches a check's status, detail and remedy, joined by " | ".
func (r doctorReport) expect(t *testing.T, name, pattern string) {
	t.Helper()
	i := slices.IndexFunc(r.Checks, func(c check) bool { return c.Name == name })
	require.GreaterOrEqual(t, i, 0, "no check %q in %v", name, r.Checks)
	c := r.Checks[i]
	assert.Regexp(t, pattern, string(c.Status)+" | "+c.Detail+" | "+c.Remedy, name)
}

func TestDoctorFindsWhatWorks(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		address := sdpcat(t, "-lkv", anyPort(t, transport)).listening()
		r := examine(t, sdpcat(t, "doctor"), 0)
		assert.Subset(t, r.Usable, []string{transport, "tcp"})
		r.expect(t, "tcp to "+transport, "^ok")

		r = examine(t, sdpcat(t, "doctor", address), 0)
		assert.Subset(t, r.Usable, []string{transport, "tcp"})
		assert.Equal(t, "shm", r.Chosen)
		r.expect(t, "dial "+transport, "^ok")
		r.expect(t, "choice", "^ok .* will try to move to shm")
	})
}

func TestDoctorGivesCausesAndCures(t *testing.T) {
	t.Run("turned off", func(t *testing.T) {
		r := examine(t, sdpcat(t, "doctor").with("SDPNET_TRANSPORTS=tcp"), exitFailure)
		r.expect(t, "settings", `^warn .* unset SDPNET_TRANSPORTS`)
		r.expect(t, "shared memory", `^fail .* turned off \| .*SDPNET_TRANSPORTS`)
		assert.Equal(t, []string{"tcp"}, r.Usable)
	})
	t.Run("no device", func(t *testing.T) {
		if devices, _ := filepath.Glob("/sys/class/infiniband/*"); len(devices) > 0 {
			t.Skip("this machine has an RDMA device")
		}
		examine(t, sdpcat(t, "doctor"), 0).expect(t, "devices", `^fail .* \| .*(rdma link add|CGO_ENABLED|install)`)
	})
	t.Run("memlock", func(t *testing.T) {
		p := sdpcat(t, "doctor")
		if os.Geteuid() == 0 {
			p.as(testenv.Nobody)
		}
		var was unix.Rlimit
		require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &was))
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 0, Max: was.Max}))
		defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &was)) }()
		examine(t, p, 0).expect(t, "memlock", `^warn \| 0 KiB.* \| .*(ulimit -l|prlimit --memlock)`)
	})
	t.Run("loopback down", func(t *testing.T) {
		isolate(t, false)
		examine(t, sdpcat(t, "doctor"), exitFailure).expect(t, "tcp", `^fail .* ip link set lo up`)
	})
	t.Run("plain server", func(t *testing.T) {
		r := examine(t, sdpcat(t, "doctor", listenOn(t, "tcp").address()), 0)
		r.expect(t, "dial shm", `^fail .* \| check whether the server uses sdpnet`)
		assert.Equal(t, []string{"tcp"}, r.Usable)
		assert.Equal(t, "tcp", r.Chosen)
	})
	t.Run("no server", func(t *testing.T) {
		host, port, err := net.SplitHostPort(closedPort(t))
		require.NoError(t, err)
		p := sdpcat(t, "doctor", host, port)
		assert.Equal(t, exitFailure, p.status())
		assert.Regexp(t, `(?m)^fail +dial tcp +.*connection refused, and nothing listens on that address\n +cure: .*sdpcat bench -l `+port+`\n\nUsable to \S+: nothing`, p.stdout.String())
	})
}

func runTool(t *testing.T, line string) {
	t.Helper()
	words := strings.Fields(line)
	out, err := exec.Command(testenv.Program(t, words[0]), words[1:]...).CombinedOutput()
	require.NoError(t, err, string(out))
}

func TestDoctorCuresOnlyWhatItHasSeen(t *testing.T) {
	t.Run("firewall", func(t *testing.T) {
		isolate(t, true)
		sdpcat(t, "-lkv", "127.0.0.1:7000").with("SDPNET_TRANSPORTS=tcp").listening()
		runTool(t, "nft add table inet t ; add chain inet t c { type filter hook output priority 0 ; } ; add rule inet t c tcp dport 7000 reject with tcp reset")
		r := examine(t, sdpcat(t, "doctor", "127.0.0.1:7000"), exitFailure)
		r.expect(t, "dial tcp", `refused, although a socket listens there \| check for a firewall`)
		r.expect(t, "dial shm", `^fail .* \| $`)
	})
	t.Run("a server that cannot offer it", func(t *testing.T) {
		address := sdpcat(t, "-lkv", "127.0.0.1:0").with("SDPNET_TRANSPORTS=rdma,tcp").listening()
		examine(t, sdpcat(t, "doctor", address), 0).expect(t, "dial shm", `the server says: it is turned off \| add it to SDPNET_TRANSPORTS`)
	})
	t.Run("a stopped server", func(t *testing.T) {
		server := sdpcat(t, "-lkv", "127.0.0.1:0")
		address := server.listening()
		require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
		var status unix.Siginfo
		require.NoError(t, unix.Waitid(unix.P_PID, server.Process.Pid, &status, unix.WSTOPPED|unix.WNOWAIT, nil))
		assert.Regexp(t, `fail +dial shm .*timeout\n +check: whether it is only slow`, sdpcat(t, "doctor", "-w", "1", address).output())
	})
	t.Run("another container", func(t *testing.T) {
		isolate(t, true)
		server := sdpcat(t, "-lkv", "7000")
		server.SysProcAttr.Cloneflags = unix.CLONE_NEWNET
		server.listening()
		inside := fmt.Sprintf("nsenter -n -t %d ", server.Process.Pid)
		for _, line := range []string{
			fmt.Sprint("ip link add name near type veth peer name far netns ", server.Process.Pid),
			"ip address add 10.1.0.1/24 dev near", "ip link set near up",
			inside + "ip address add 10.1.0.2/24 dev far", inside + "ip link set far up",
		} {
			runTool(t, line)
		}
		examine(t, sdpcat(t, "doctor", "10.1.0.2:7000"), 0).expect(t, "containers", `the veth near.* \| check .*SDPNET_RENDEZVOUS`)
		examine(t, sdpcat(t, "doctor", "10.1.0.2:7001"), exitFailure).expect(t, "dial tcp", `refused \| check on that host`)
		assert.NotContains(t, sdpcat(t, "doctor", sdpcat(t, "-lkv", "10.1.0.1:0").with("SDPNET_TRANSPORTS=tcp").listening()).output(), "RENDEZVOUS")
	})
}

func TestLibraryCheck(t *testing.T) {
	const name = "libsdpcat-test.so.1"
	assert.Equal(t, check{name, statusFail, "not installed", "cure"}, libraryCheck(name, "cure"))
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	t.Setenv("LD_LIBRARY_PATH", dir)
	assert.Equal(t, check{name, statusOK, filepath.Join(dir, name), ""}, libraryCheck(name, "cure"))
}
