//go:build linux

package fault

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// sendBuffer keeps these tests' stalled sockets from using up the machine's TCP memory.
const sendBuffer = 64 << 10

// serveHTTP answers /big without end, and any other path with nothing.
func serveHTTP(l net.Listener) {
	chunk := make([]byte, 64<<10)
	server := http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			for err := error(nil); r.URL.Path == "/big" && err == nil; {
				_, err = w.Write(chunk)
			}
		}),
		ConnState: func(c net.Conn, state http.ConnState) {
			if state == http.StateNew {
				_ = c.(sdpnet.Conn).SetWriteBuffer(sendBuffer)
			}
		},
	}
	panic(server.Serve(l))
}

// serveFrugally echoes through a small buffer for each connection.
func serveFrugally(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			panic(err)
		}
		go func() {
			defer c.Close()
			_ = c.(sdpnet.Conn).SetWriteBuffer(sendBuffer)
			_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 2048))
		}()
	}
}

// dialMany dials n connections, and runs each step on all of them before the next.
func dialMany(t *testing.T, network, address string, n int, steps ...func(c net.Conn) error) []sdpnet.Conn {
	conns := make([]sdpnet.Conn, n)
	for i := range conns {
		conns[i] = testnet.Dial(t, network, address)
		require.NoError(t, conns[i].SetWriteBuffer(sendBuffer))
	}
	for _, step := range steps {
		calls := make([]*testnet.Call, n)
		for i, c := range conns {
			calls[i] = testnet.Go(func() error { return step(c) })
		}
		for _, call := range calls {
			require.NoError(t, call.Wait(t))
		}
	}
	return conns
}

// warmUp returns a step that makes round trips until the stream has moved, if it can.
func warmUp(network string, roundTrip func(c net.Conn) error) func(c net.Conn) error {
	return func(c net.Conn) error {
		for i := 0; i == 0 || network != "tcp" && !testnet.Moved(c); i++ {
			if err := roundTrip(c); err != nil {
				return err
			}
			time.Sleep(time.Duration(min(i, 50)) * time.Millisecond)
		}
		return nil
	}
}

func TestClientsThatPipelineAndReadNothing(t *testing.T) {
	const budget = 8 << 20
	clients := testenv.Scale(100, 6)
	request := func(path string) string { return "GET " + path + " HTTP/1.1\r\nHost: x\r\n\r\n" }
	ask := func(c net.Conn) error {
		if _, err := io.WriteString(c, request("/")); err != nil {
			return err
		}
		response, err := http.ReadResponse(bufio.NewReader(c), nil)
		if err != nil {
			return err
		}
		return response.Body.Close()
	}
	many := []byte(strings.Repeat(request("/big"), 1000))
	pipeline := func(c net.Conn) (err error) {
		for err == nil {
			if err = c.SetWriteDeadline(time.Now().Add(testenv.Scale(500*time.Millisecond, 3*time.Second))); err == nil {
				_, err = c.Write(many)
			}
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		}
		return err
	}
	testenv.AllTransports(t, func(t *testing.T, network string) {
		defer testenv.SetMoves(testenv.Eager)()
		server := startAs(t, testenv.Spec{Env: []string{fmt.Sprint("SDPNET_BUFFER_MIB=", budget>>20)}})
		address := server.do("listen", network, testnet.AnyPort(t, network))
		server.do("serve-http")
		before := server.usage()
		dialMany(t, network, address, clients, warmUp(network, ask), pipeline)
		after := server.usage()
		t.Logf("the heap grew by %d KiB, of which %d are unread; %d KiB are shared",
			(after.Heap-before.Heap)>>10, after.BufferedBytes>>10, after.Shared>>10)

		// Only a direct connection has unread bytes on the heap: the budget, and for each
		// connection its assured 64 KiB and one message. RDMA has so few buffers that the
		// server's own Write needs them, and takes what they held to the heap as well.
		unread := map[string]int64{
			"shm":  int64(budget + clients*(64+32)<<10),
			"rdma": int64(budget + clients*1536<<10),
		}[network]
		require.LessOrEqual(t, after.BufferedBytes, unread)
		require.Less(t, after.Heap-before.Heap, unread*5/4+int64(2<<20+clients*32<<10))
	})
}

// confine puts r in a new cgroup, below the test's own, that may use so many bytes.
func (r remote) confine(bytes int) {
	r.t.Helper()
	testenv.NeedRoot(r.t, "make a cgroup")
	groups, err := os.ReadFile("/proc/self/cgroup")
	require.NoError(r.t, err)
	own, limit := "/sys/fs/cgroup", "memory.max"
	if v1 := regexp.MustCompile(`:memory:(.*)`).FindSubmatch(groups); v1 != nil {
		own, limit = filepath.Join(own, "memory", string(v1[1])), "memory.limit_in_bytes"
	} else if v2 := regexp.MustCompile(`(?m)^0::(.*)`).FindSubmatch(groups); v2 != nil {
		own = filepath.Join(own, string(v2[1]))
	}
	group, err := os.MkdirTemp(own, "sdpnet")
	if err == nil {
		r.t.Cleanup(func() {
			r.Kill()
			testenv.Eventually(r.t, func() error { return os.Remove(group) })
		})
		err = os.WriteFile(filepath.Join(group, limit), fmt.Append(nil, bytes), 0)
	}
	if err != nil {
		r.t.Skipf("this process may not limit the memory of a cgroup below its own: %v", err)
	}
	require.NoError(r.t, os.WriteFile(filepath.Join(group, "cgroup.procs"), fmt.Append(nil, r.PID()), 0))
}

func TestEchoServerInASmallCgroup(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector's own memory would fill the cgroup")
	}
	const limit, heap, clients = 128 << 20, 48 << 20, 500
	for _, network := range []string{"tcp", testenv.AnchoredSHM, "shm"} {
		t.Run(network, func(t *testing.T) {
			defer testenv.SetMoves(testenv.Eager)()
			server := start(t)
			server.confine(limit)
			address := server.do("listen", network, testnet.AnyPort(t, network))
			server.do("serve-frugally", heap)
			conns := dialMany(t, network, address, clients,
				warmUp(network, func(c net.Conn) error { return testnet.RoundTrip(c, 1, 100) }),
				func(c net.Conn) error { _, err := testnet.Fill(c, new(testnet.Stream)); return err })
			t.Logf("%+v", server.usage())
			for _, c := range conns {
				require.NoError(t, testnet.Do(t, func() error { return new(testnet.Stream).Receive(c, 8<<10, 8<<10) }))
			}
			require.NoError(t, testnet.Do(t, func() error { _, err := visit(network, address); return err }))
		})
	}
}
