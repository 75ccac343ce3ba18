//go:build linux

package fault

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// holdings is what a process must give back exactly.
type holdings struct {
	Descriptors, Goroutines int
	SharedMappings          int
	PinnedKiB               int64 // by the kernel's count
	Conns                   int
	BufferedBytes           int64
}

// usage is what a process holds, by the kernel's and the runtime's counts.
type usage struct {
	holdings
	Heap    int64 // live objects
	Private int64 // resident anonymous memory and page tables
	Shared  int64 // pages of memfd segments, whoever touched them
}

// measure returns this process's usage, as JSON.
func measure() (string, error) {
	runtime.GC() // the second collection empties the pools
	debug.FreeOSMemory()
	fds, err1 := os.ReadDir("/proc/self/fd")
	maps, err2 := os.ReadFile("/proc/self/maps")
	status, err3 := os.ReadFile("/proc/self/status")
	if err := errors.Join(err1, err2, err3); err != nil {
		return "", err
	}
	kib := func(field string) int64 { return statusField(status, field) }
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	stats := sdpnet.ReadStats()
	u := usage{
		holdings: holdings{
			Descriptors: len(fds), Goroutines: runtime.NumGoroutine(), PinnedKiB: kib("VmPin"),
			Conns: stats.Conns, BufferedBytes: stats.BufferedBytes,
		},
		Heap:    int64(m.HeapAlloc),
		Private: (kib("RssAnon") + kib("VmPTE")) << 10,
	}
	if testenv.Race { // the detector's own memory would swamp ours
		u.Private = int64(m.HeapInuse + m.StackInuse)
	}
	for line := range strings.Lines(string(maps)) {
		var from, to uintptr
		var mode string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &mode); err != nil {
			return "", err
		}
		if strings.HasSuffix(mode, "s") {
			u.SharedMappings++
		}
		if strings.Contains(line, "/memfd:") {
			u.Shared += resident(from, to)
		}
	}
	text, err := json.Marshal(u)
	return string(text), err
}

// statusField returns a number from the text of /proc/self/status.
func statusField(status []byte, field string) (n int64) {
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	if _, err := fmt.Sscan(rest, &n); err != nil {
		panic(fmt.Sprint(field, ": ", err))
	}
	return n
}

// resident counts the bytes behind a mapping that are in memory, also those
// that are not in this process's page tables.
func resident(from, to uintptr) (bytes int64) {
	pages := make([]byte, int(to-from)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, from, to-from, uintptr(unsafe.Pointer(&pages[0])))
	if errno == unix.ENOMEM { // the mapping has gone meanwhile
		return 0
	} else if errno != 0 {
		panic(fmt.Sprint("mincore: ", errno))
	}
	for _, p := range pages {
		bytes += int64(p&1) * int64(os.Getpagesize())
	}
	return bytes
}

// cpuTime returns the nanoseconds of CPU that this process has used.
func cpuTime() (int64, error) {
	var r syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &r)
	return r.Utime.Nano() + r.Stime.Nano(), err
}

func (r remote) usage() (u usage) {
	r.t.Helper()
	require.NoError(r.t, json.Unmarshal([]byte(r.do("usage")), &u))
	return u
}

// baseline returns the usage to which r must return after talking with the echo
// server at address, which may be r itself. On RDMA it is taken after one
// connection, since a process keeps its device and first arena.
func (r remote) baseline(network, address string) usage {
	r.t.Helper()
	if testenv.TransportOf(network) == "rdma" {
		r.do("stay", network, address)
		testenv.Eventually(r.t, func() error {
			if n := r.usage().Conns; n != 0 {
				return fmt.Errorf("%d connections are open", n)
			}
			return nil
		})
	}
	r.usage() // the runtime's poller opens descriptors on first use
	return r.usage()
}

// returnsTo waits until r holds no more than it did.
func (r remote) returnsTo(before usage) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		now := r.usage()
		if now.Descriptors > before.Descriptors || now.Goroutines > before.Goroutines ||
			now.SharedMappings > before.SharedMappings || now.PinnedKiB > before.PinnedKiB ||
			now.Conns != before.Conns || now.BufferedBytes != before.BufferedBytes {
			return fmt.Errorf("it holds %+v, and began with %+v", now.holdings, before.holdings)
		}
		// The runtime keeps the records of dead goroutines and threads.
		if grown := now.Heap - before.Heap; grown > 1<<20+before.Heap {
			return fmt.Errorf("the heap has grown by %d bytes", grown)
		}
		return nil
	})
}

// hold opens n more connections to an echo server, and uses each once.
func (p *peer) hold(network, address string, n int) error {
	for i := range n {
		c, err := dial(network, address)
		if err == nil {
			p.idle = append(p.idle, c)
			err = testnet.RoundTrip(c, uint32(i), 64)
		}
		if err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
	}
	return nil
}

// carry sends n bytes there and back on each connection.
func carry(conns []net.Conn, n int) error {
	for i, c := range conns {
		if err := testnet.RoundTrip(c, uint32(i), n); err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
	}
	return nil
}

func (p *peer) moved() (n int) {
	for _, c := range p.idle {
		if testnet.Moved(c) {
			n++
		}
	}
	return n
}

func (p *peer) ports() string {
	low, high := 1<<16, 0
	for _, c := range p.idle {
		port := c.LocalAddr().(*net.TCPAddr).Port
		low, high = min(low, port), max(high, port)
	}
	return fmt.Sprint(low, high)
}

// visits makes n connections, four at a time, and ends them in every way.
func visits(network, address string, n int) error {
	one := func(i int) error {
		c, err := testnet.DialTo(network, address)
		if err != nil {
			return err
		}
		switch i % 5 {
		case 1:
			err = testnet.RoundTrip(c, 1, 64)
		case 2:
			err = errors.Join(testnet.RoundTrip(c, 1, 64), c.SetLinger(0))
		case 3: // the answer is left unread
			err = new(testnet.Stream).Send(c, 64, 64)
		case 4: // the server closes first
			if err = c.CloseWrite(); err == nil {
				_, err = c.WriteTo(new(testnet.Stream))
			}
		}
		return errors.Join(err, c.Close())
	}
	var calls []*testnet.Call
	for range 4 {
		calls = append(calls, testnet.Go(func() (err error) {
			for i := 0; i < n/4 && err == nil; i++ {
				err = one(i)
			}
			return err
		}))
	}
	var err error
	for _, call := range calls {
		err = errors.Join(err, call.Err())
	}
	return err
}
