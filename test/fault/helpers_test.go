//go:build linux

package fault

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// These tests keep the default handshake timeout, as programs do. Only an emulated
// machine is too slow for it.
func TestMain(m *testing.M) {
	if os.Getenv("SDPNET_TEST_ROLE") != "" || testenv.Slow() {
		testenv.Main(m, map[string]testenv.Role{"peer": runPeer, testenv.PestRole: testenv.RunPest})
	}
	m.Run()
}

// Settings for a peer's environment.
const (
	eager          = "SDPNET_TEST_MOVE=eager"  // streams ask for a link at once
	restless       = "SDPNET_TEST_MOVE=random" // and move down and up again at random
	defaultTimeout = "SDPNET_HANDSHAKE_TIMEOUT="
	longTimeout    = "SDPNET_HANDSHAKE_TIMEOUT=30s"
)

// startOn starts a peer for a test of network. An anchored network's streams move at
// once, and under the build tag sdpnet_moves they keep moving.
func startOn(t testing.TB, network string) remote {
	t.Helper()
	if testenv.Anchored(network) {
		return startAs(t, testenv.Spec{Env: []string{restless}})
	}
	return start(t)
}

// onFastNetworks runs f on the direct networks and on the anchored ones.
func onFastNetworks(t *testing.T, f func(t *testing.T, network string)) {
	for _, network := range []string{"shm", testenv.AnchoredSHM, "rdma", testenv.AnchoredRDMA} {
		t.Run(network, func(t *testing.T) {
			testenv.Host(t, network)
			f(t, network)
		})
	}
}

// A remote is the test's handle on a [peer].
type remote struct {
	*testenv.Process
	t testing.TB
}

func start(t testing.TB) remote { t.Helper(); return startAs(t, testenv.Spec{}) }

func startAs(t testing.TB, spec testenv.Spec) remote {
	t.Helper()
	spec.Role = "peer"
	return remote{spec.Start(t), t}
}

// answer waits for the answer to a command that was sent.
func (r remote) answer() (string, error) {
	r.t.Helper()
	verdict, rest, _ := strings.Cut(r.Line(), " ")
	if verdict != "ok" {
		return "", errors.New(rest)
	}
	return rest, nil
}

func (r remote) try(command ...any) (string, error) {
	r.t.Helper()
	r.Send(command...)
	return r.answer()
}

func (r remote) do(command ...any) string {
	r.t.Helper()
	answer, err := r.try(command...)
	require.NoError(r.t, err, "%v", command)
	return answer
}

// serve makes r an echo server, and returns its address.
func (r remote) serve(network, address string) string {
	r.t.Helper()
	address = r.do("listen", network, address)
	r.do("serve")
	return address
}

// reaches waits until r's streams to an echo server end up on the transport want.
// None of them may fail meanwhile.
func (r remote) reaches(network, address, want string) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		r.do("dial", network, address)
		got := r.do("decide")
		if r.do("close"); !strings.HasPrefix(got, want) {
			return fmt.Errorf("the path is %s, want %s", got, want)
		}
		return nil
	})
}

// A link is a connection between the test and a second process.
type link struct {
	sdpnet.Conn
	network string
	peer    remote
	count   *os.File // see the command "flood"
}

// A stage is where an anchored stream is when a test gets it.
type stage string

const (
	fresh  stage = "fresh"  // on TCP, from which it moves if the test is lively enough
	moved  stage = "moved"  // on its link
	moving stage = "moving" // down and up again, at random
)

// onLinks runs f on each network, with the second process as the dialer and then
// as the listener, and on an anchored one at each stage. f calls connect for each
// link that it needs, before any t.Parallel.
func onLinks(t *testing.T, f func(t *testing.T, connect func() link)) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for i, role := range []string{"dialer", "listener"} {
			stages := []stage{""}
			if testenv.Anchored(network) {
				stages = testenv.Scale([]stage{fresh, moved, moving}, []stage{moved, moving}[i:i+1])
			}
			for _, stage := range stages {
				t.Run(strings.TrimSpace(role+" "+string(stage)), func(t *testing.T) {
					f(t, func() link { return newLink(t, network, role, stage) })
				})
			}
		}
	})
}

func newLink(t *testing.T, network, role string, stage stage) link {
	count, err := os.CreateTemp(t.TempDir(), "count")
	require.NoError(t, err)
	t.Cleanup(func() { count.Close() })
	spec := testenv.Spec{Files: []*os.File{count}}
	if stage == moving {
		// Both ends, or this one would take the other's moves for failures and hold off.
		testenv.NeedRandomMoves(t)
		defer testenv.SetMoves(testenv.Random)()
	}
	k := link{network: network, count: count, peer: startAs(t, spec)}
	if role == "dialer" {
		l := testnet.Listen(t, network)
		k.peer.do("dial", network, l.Addr())
		k.Conn = testnet.Accept(t, l)
	} else {
		k.Conn = testnet.Dial(t, network, k.peer.do("listen", network, testnet.AnyPort(t, network)))
		k.peer.do("accept")
	}
	if stage == moved || stage == moving {
		k.peer.Send("warm")
		require.NoError(t, testnet.Do(t, func() error { return warm(k.Conn) }))
		_, err := k.peer.answer()
		require.NoError(t, err)
	}
	return k
}

// warm moves a stream up, with a peer that calls echoZeros.
func warm(c net.Conn) error {
	for b := []byte{0}; !testnet.Moved(c); time.Sleep(testenv.Scale(50*time.Microsecond, 5*time.Millisecond)) {
		if _, err := c.Write(b); err != nil {
			return err
		}
		if _, err := c.Read(b); err != nil {
			return err
		}
	}
	_, err := c.Write([]byte{1})
	return err
}

// echoZeros echoes until it has read a byte that is not zero.
func echoZeros(c net.Conn) error {
	for b := []byte{0}; ; {
		if _, err := c.Read(b); err != nil || b[0] != 0 {
			return err
		}
		if _, err := c.Write(b); err != nil {
			return err
		}
	}
}

// ended reports whether err tells of a peer that is gone.
func ended(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}

func requireEnded(t *testing.T, err error) {
	t.Helper()
	require.True(t, ended(err), "want EOF, EPIPE or ECONNRESET, got %v", err)
}

func flood(c net.Conn, s *testnet.Stream) error {
	for {
		if err := s.Send(c, 1<<30, 100_000); err != nil {
			return err
		}
	}
}

// moment sleeps for a random time that is long beside one message.
func moment() { time.Sleep(rand.N(testenv.Scale(4*time.Millisecond, 200*time.Millisecond))) }

// rounds is how often to repeat a test that depends on a random moment.
func rounds(n int) int {
	if testenv.Long() {
		n *= 20
	}
	return testenv.Scale(n, max(n/10, 1))
}
