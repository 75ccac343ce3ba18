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

func TestMain(m *testing.M) { testenv.Main(m, map[string]testenv.Role{"peer": runPeer}) }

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

// reaches waits until r's dials to an echo server take the transport want.
// None of them may fail meanwhile.
func (r remote) reaches(network, address, want string) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		if got := r.do("visit", network, address); !strings.HasPrefix(got, want) {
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

// onLinks runs f on each transport, with the second process as the dialer and
// then as the listener. f calls connect for each link that it needs.
func onLinks(t *testing.T, f func(t *testing.T, connect func() link)) {
	testenv.Transports(t, func(t *testing.T, network string) {
		for _, role := range []string{"dialer", "listener"} {
			t.Run(role, func(t *testing.T) {
				f(t, func() link {
					count, err := os.CreateTemp(t.TempDir(), "count")
					require.NoError(t, err)
					t.Cleanup(func() { count.Close() })
					k := link{network: network, count: count, peer: startAs(t, testenv.Spec{Files: []*os.File{count}})}
					if role == "dialer" {
						l := testnet.Listen(t, network)
						k.peer.do("dial", network, l.Addr())
						k.Conn = testnet.Accept(t, l)
					} else {
						k.Conn = testnet.Dial(t, network, k.peer.do("listen", network, testnet.AnyPort(t, network)))
						k.peer.do("accept")
					}
					return k
				})
			})
		}
	})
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
