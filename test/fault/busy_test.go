//go:build linux

package fault

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A host's load must not keep a busy stream on TCP. This test is not parallel, so that
// the others here do not run under its load.
func TestBusyStreamMovesOnABusyHost(t *testing.T) {
	const threads = 65
	cpus := allowedCPUs(t)
	if len(cpus) < 2 {
		testenv.Missing(t, "needs two CPUs")
	}
	for _, c := range []struct {
		name       string
		ends, load []int // the CPUs of each
		procs      int
	}{
		{name: "pinned beside the load", ends: cpus[:1], load: cpus[1:2], procs: 1},
		{name: "GOMAXPROCS=64 under the load", ends: cpus[:2], load: cpus[:2], procs: 64},
	} {
		t.Run(c.name, func(t *testing.T) {
			spec := testenv.Spec{Env: []string{fmt.Sprint("GOMAXPROCS=", c.procs)}}
			server, client := startPinned(t, c.ends, spec), startPinned(t, c.ends, spec)
			for _, end := range []remote{server, client} {
				require.Equal(t, fmt.Sprint(len(c.ends), c.procs), end.do("processors"))
			}
			spinner := startPinned(t, c.load, testenv.Spec{})
			spinner.do("spin", threads)
			testenv.Eventually(t, func() error {
				if n := runnableThreads(spinner); n < threads {
					return fmt.Errorf("only %d threads are runnable", n)
				}
				return nil
			})

			client.do("dial", testnet.Auto, server.serve(testnet.Auto, "127.0.0.1:0"))
			// The first batch pays for the move, and one in which an end is held up may take TCP.
			const trips, size = 500, 4 << 10
			testenv.Eventually(t, func() error {
				before := number(client.do("fast-bytes"))
				client.do("round-trips", trips, size)
				if fast, all := number(client.do("fast-bytes"))-before, 2*trips*size; fast < all*9/10 {
					return fmt.Errorf("only %d of %d bytes took shared memory; the path is %s", fast, all, client.do("path"))
				}
				return nil
			})
			require.Equal(t, "shm", client.do("path"))
		})
	}
}

// allowedCPUs returns those on which the test may run.
func allowedCPUs(t *testing.T) (cpus []int) {
	var allowed unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// startPinned starts a peer that has only those CPUs from its start, which is when the
// runtime counts them. It inherits them from the thread that starts it.
func startPinned(t *testing.T, cpus []int, spec testenv.Spec) remote {
	var before, pinned unix.CPUSet
	for _, cpu := range cpus {
		pinned.Set(cpu)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.NoError(t, unix.SchedGetaffinity(0, &before))
	require.NoError(t, unix.SchedSetaffinity(0, &pinned))
	defer func() { require.NoError(t, unix.SchedSetaffinity(0, &before)) }()
	return startAs(t, spec)
}

// spin keeps n threads runnable until this process ends. They have the lowest priority, so
// 65 of them take about as much from the tests of other packages as one ordinary thread.
func spin(n int) (err error) {
	runtime.GOMAXPROCS(n + 1)
	ready, begin := make(chan error), make(chan struct{})
	defer close(begin)
	for range n {
		go func() {
			runtime.LockOSThread()
			ready <- unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), 19)
			<-begin
			for { //nolint:staticcheck // Spinning is the purpose.
			}
		}()
		err = errors.Join(err, <-ready)
	}
	return err
}

// runnableThreads counts those of a process that run or wait for a CPU.
func runnableThreads(r remote) (n int) {
	for _, thread := range r.Entries("task") {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/stat", r.PID(), thread.Name())) // it may have ended
		if bytes.Contains(stat, []byte(") R ")) {
			n++
		}
	}
	return n
}
