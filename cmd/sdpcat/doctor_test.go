//go:build linux

package main

import (
	"net"
	"os"
	"path/filepath"
	"slices"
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
		assert.Subset(t, examine(t, sdpcat(t, "doctor"), 0).Usable, []string{transport, "tcp"})

		r := examine(t, sdpcat(t, "doctor", address), 0)
		assert.Subset(t, r.Usable, []string{transport, "tcp"})
		assert.Equal(t, "shm", r.Chosen)
		r.expect(t, "dial "+transport, "^ok")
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
		r.expect(t, "dial shm", `^fail .* \| .*sdpnet`)
		assert.Equal(t, []string{"tcp"}, r.Usable)
		assert.Equal(t, "tcp", r.Chosen)
	})
	t.Run("no server", func(t *testing.T) {
		host, port, err := net.SplitHostPort(closedPort(t))
		require.NoError(t, err)
		p := sdpcat(t, "doctor", host, port)
		assert.Equal(t, exitFailure, p.status())
		assert.Regexp(t, `(?m)^fail +dial tcp +.*connection refused\n +cure: .*sdpcat bench -l `+port+`\n\nUsable to \S+: nothing`, p.stdout.String())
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
