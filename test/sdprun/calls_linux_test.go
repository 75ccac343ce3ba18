package sdprun

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// An echo is testdata/echo.py, and our connection to it.
type echo struct {
	client
	t      *testing.T
	server *process
}

func startEcho(t *testing.T, way string, env ...string) echo {
	port := newPort()
	server := start(t, with(checked(python, "testdata/echo.py", way, port), env...))
	awaitListening(t, server)
	return echo{dial(t, port), t, server}
}

// startSwitched returns an echo that has moved, and then been told to turn to its way.
func startSwitched(t *testing.T, way string) echo {
	e := startEcho(t, way)
	e.moveUp(t, e.ping)
	_, err := io.WriteString(e, "switch!!")
	require.NoError(t, err)
	return e
}

// awaitListening makes no connection, as the server takes only one.
func awaitListening(t *testing.T, p *process) {
	eventually(t, "the server has put up its sign", func() bool {
		pid := p.Process.Pid
		inode, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/3", pid))
		names, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", pid))
		return bytes.Contains(names, []byte("@sdpnet/"+strings.Trim(inode, "socket:[]")+"/0"))
	})
}

func (e echo) ping() {
	_, err := io.WriteString(e, "ping....")
	require.NoError(e.t, err)
	got := make([]byte, 8)
	_, err = io.ReadFull(e, got)
	require.NoError(e.t, err)
	require.Equal(e.t, "ping....", string(got))
}

// finish sends first and some more bytes, and then the end, without waiting for the echo.
func (e echo) finish(first string, size int) {
	sent, failure := make([]byte, size), make(chan error, 1)
	rand.Read(sent)
	go func() {
		_, err := e.Write(append([]byte(first), sent...))
		if err == nil {
			err = e.CloseWrite()
		}
		failure <- err
	}()
	got, err := io.ReadAll(e)
	require.NoError(e.t, err)
	require.NoError(e.t, <-failure)
	require.Len(e.t, got, size)
	require.True(e.t, bytes.Equal(sent, got), "the echo differs")
	require.NoError(e.t, e.server.wait())
}

// servedWays make their calls through the engine.
const servedWays = "blocking vectors messages peek sendfile with_select with_poll epoll_level epoll_edge"

func TestCallsThatKeepTheLink(t *testing.T) {
	for way := range strings.FieldsSeq(servedWays + " environment threads idle_child close_all setuid signals raw_close main_thread_exits") {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			e := startSwitched(t, way)
			// A wait that missed the link would have its bytes sent again by TCP each time.
			e.moveUp(t, func() {
				for range 50 {
					e.ping()
				}
			})
			e.finish("", 4<<20)
		})
	}
}

// Bytes lie in the link as the server changes its way. The larger size overflows it too.
func TestAllElseEndsOnTCP(t *testing.T) {
	for way := range strings.FieldsSeq(`dup exec_cat exec_inherits vfork_cat spawn_cat passed child_serves child_serves_alone
		bare_child_serves child_outlives stdio raw_calls unseen_calls mixed_writes io_uring splice one_shot nested_epoll`) {
		for _, size := range []int{1000, 1 << 20} {
			t.Run(fmt.Sprint(way, "/", size), func(t *testing.T) {
				t.Parallel()
				e := startEcho(t, way)
				e.moveUp(t, e.ping)
				e.finish("switch!!", size)
				if strings.Contains(e.server.String(), "no io_uring") {
					t.Skip("the kernel refuses io_uring")
				}
			})
		}
	}
}

// The server cannot ask for its bytes back while it is stopped, and the FIN must not pass them.
func TestARawReadAfterAStopMissesNothing(t *testing.T) {
	for _, way := range []string{"stopped_then_raw", "stopped_then_unseen"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			e := startSwitched(t, way)
			eventually(t, "the server has stopped", func() bool {
				stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", e.server.Process.Pid))
				return bytes.Contains(stat, []byte(") T "))
			})
			sent := rand.Text()
			_, err := io.WriteString(e, sent)
			require.NoError(t, err)
			require.NoError(t, e.CloseWrite())
			require.NoError(t, e.server.Process.Signal(syscall.SIGCONT))
			got, err := io.ReadAll(e)
			require.NoError(t, err)
			require.Equal(t, sent, string(got))
		})
	}
}

// A read by the shim must not give the link's copy of bytes that one past it has had.
func TestReadsMayTakeTurnsWithTheShim(t *testing.T) {
	for range 5 {
		e := startSwitched(t, "mixed_reads")
		for range 20 {
			sent, got := rand.Text(), make([]byte, 26)
			_, err := io.WriteString(e, sent)
			require.NoError(t, err)
			_, err = io.ReadFull(e, got)
			require.NoError(t, err)
			require.Equal(t, sent, string(got))
		}
	}
}

func TestAConnectionWhosePeerNeverPairsIsGivenBack(t *testing.T) {
	marking := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
		return host.SetHopLimit(socket, netip.IPv4Unspecified(), 132)
	}}
	for way := range strings.FieldsSeq(servedWays) {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			port := newPort()
			server := start(t, with(checked(python, "testdata/echo.py", way, port), "SDPNET_DEBUG=1"))
			awaitListening(t, server)
			c, err := marking.Dial("tcp", "127.0.0.1:"+port)
			require.NoError(t, err)
			e := echo{newClient(t, c), t, server}
			_, err = io.WriteString(e, "switch!!")
			require.NoError(t, err)
			eventually(t, "the engine has given the connection back", func() bool {
				for range 500 {
					e.ping()
				}
				return strings.Contains(server.String(), "the peer has not paired")
			})
			e.finish("", 4<<20)
		})
	}
}

func TestAConnectionWhoseWritesWaitInVainIsGivenBack(t *testing.T) {
	p := start(t, with(checked(python, "testdata/pair.py", "reader_is_never_there"), "SDPNET_DEBUG=1"))
	eventually(t, "the engine has given it back", func() bool { return strings.Contains(p.String(), "the link has been of little use") })
}

func TestAPoolOfConnectionsToTheShimStaysOnTCP(t *testing.T) {
	output(t, checked(python, "testdata/pair.py", "pool"))
}

func TestAHandlerMayWrite(t *testing.T) {
	e := startSwitched(t, "handler_writes")
	for alarms := 0; alarms < 1000; {
		e.moveUp(t, func() {
			_, err := io.WriteString(e, "x")
			require.NoError(t, err)
			got, err := e.ReadString('x')
			require.NoError(t, err)
			require.Equal(t, "x", strings.TrimLeft(got, string(rune(syscall.SIGALRM))))
			alarms += len(got) - 1
		})
	}
}

// Each case holds on TCP too, and has the engine's log show that it ran on a link.
func TestResultsAreThoseOfTCP(t *testing.T) {
	for name := range strings.FieldsSeq(`close_under_read reset_under_write reset_under_read pending_signal many_threads
		vfork_before_move copied_before_connect reset_shows_in_poll small_buffers finer_epoll unseen_at_both_ends peer_dies
		copied_while_peer_is_stopped`) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			output(t, exec.Command(python, "testdata/pair.py", name))
			require.Contains(t, output(t, with(checked(python, "testdata/pair.py", name), forced, "SDPNET_DEBUG=1")), "to=shm")
		})
	}
}

func TestWhatStaysOnTCP(t *testing.T) {
	for name, c := range map[string]struct{ way, setting, cause string }{
		"bytes that the shim missed": {"raw_first", "SDPNET_PORTS=", "have not passed through the shim"},
		"another port":               {"blocking", "SDPNET_PORTS=1", "SDPNET_PORTS"},
		"another peer":               {"blocking", "SDPNET_PEERS=10.0.0.0/8", "SDPNET_PEERS"},
	} {
		t.Run(name, func(t *testing.T) {
			e := startEcho(t, c.way, c.setting, "SDPNET_DEBUG=1")
			for range 1500 {
				e.ping()
			}
			e.finish("switch!!", 1000)
			require.Zero(t, sdpnet.InfoOf(e.Conn).Paths.SHM)
			require.Contains(t, e.server.String(), c.cause)
		})
	}
}

func TestASlowProgramLoadsNoEngine(t *testing.T) {
	t.Parallel()
	e := startEcho(t, "blocking")
	for range 700 {
		e.ping()
		time.Sleep(5 * time.Millisecond)
	}
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", e.server.Process.Pid))
	require.NoError(t, err)
	require.NotContains(t, string(maps), "libsdprun-engine")
	e.moveUp(t, e.ping)
}

func TestAServerInAnotherContainer(t *testing.T) {
	dir, other, port := openFolder(t), testenv.NewNetwork(t), newPort()
	testenv.Run(t, "ip -batch -", "link add here type veth peer name there netns %s\naddress add 10.9.0.1/24 dev here\nlink set here up", other.Path())
	other.Run("ip -batch -", "address add 10.9.0.2/24 dev there\nlink set there up")
	var server *process
	other.Inside(func() {
		server = start(t, with(checked(python, "testdata/echo.py", "epoll_level", port), "SDPNET_RENDEZVOUS="+dir))
	})
	awaitListening(t, server)
	t.Setenv("SDPNET_RENDEZVOUS", dir)
	c, err := sdpnet.Dial("tcp", net.JoinHostPort("10.9.0.2", port))
	require.NoError(t, err)
	e := echo{newClient(t, c), t, server}
	e.moveUp(t, e.ping)
	e.finish("switch!!", 1<<20)
}
