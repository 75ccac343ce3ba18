package sdpgo

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// bin holds what several tests use.
var bin string

func TestMain(m *testing.M) {
	if file := os.Getenv(totalsVariable); file != "" {
		os.Exit(watch(file, os.Args[1:]))
	}
	if os.Getenv("SDPNET_TEST_ROLE") != "" {
		testenv.Main(m, map[string]testenv.Role{"client": runClient, testenv.PestRole: testenv.RunPest})
	}
	testenv.AwaitFastPaths()
	var err error
	if bin, err = os.MkdirTemp("", "sdpgo"); err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(bin) }()
	m.Run()
}

func needSlowTests(t *testing.T) {
	if os.Getenv("SDPNET_TEST_SDPGO") != "1" {
		t.Skip("needs minutes: set SDPNET_TEST_SDPGO=1")
	}
}

// buildOnce returns a function that gives the path of a built package.
func buildOnce(pkg string, command func(*testing.T) string) func(*testing.T) string {
	var once sync.Once
	return func(t *testing.T) string {
		program := filepath.Join(bin, filepath.Base(pkg))
		once.Do(func() { run(t, ".", nil, command(t), "build", "-o", program, pkg) })
		require.FileExists(t, program)
		return program
	}
}

var (
	sdpgo = buildOnce("../../cmd/sdpgo", func(*testing.T) string { return "go" })
	probe = buildOnce("./testdata/probe", sdpgo)
	echo  = buildOnce("./testdata/echo", sdpgo)
)

func command(dir string, env []string, args ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), env...)
	return cmd
}

// run returns all that a command printed, and fails the test if the command fails.
func run(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	out, err := command(dir, env, args...).CombinedOutput()
	require.NoError(t, err, "%v:\n%s", args, out)
	return string(out)
}

// A peer is the test's end of a connection with a probe.
type peer struct {
	sdpnet.Conn
	probe  *exec.Cmd
	input  io.Closer
	stderr bytes.Buffer
}

// A trial says how to start a probe, and how to meet it.
type trial struct {
	program    []string
	way, means string
	env        []string
	plainPeer  bool
}

func (tr trial) connect(t *testing.T) *peer {
	t.Helper()
	listen, dial := sdpnet.Listen, sdpnet.Dial
	if tr.plainPeer {
		listen, dial = net.Listen, net.Dial
	}
	ctx, cancel := context.WithTimeout(t.Context(), 4*testenv.Patience())
	t.Cleanup(cancel)
	p := &peer{probe: exec.CommandContext(ctx, tr.program[0], append(tr.program[1:], tr.way, tr.means)...)}
	p.probe.Env, p.probe.Stderr = append(os.Environ(), tr.env...), &p.stderr
	output, err := p.probe.StdoutPipe()
	require.NoError(t, err)
	p.input, err = p.probe.StdinPipe()
	require.NoError(t, err)

	var l net.Listener
	if strings.HasPrefix(tr.way, "Dial") {
		l, err = listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		context.AfterFunc(ctx, func() { l.Close() })
		p.probe.Args = append(p.probe.Args, l.Addr().String())
	} else if tr.way == "FileListener" {
		inherited, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		require.NoError(t, err)
		defer inherited.Close()
		file, err := inherited.File()
		require.NoError(t, err)
		defer file.Close()
		p.probe.ExtraFiles = []*os.File{file}
	}
	require.NoError(t, p.probe.Start())
	t.Cleanup(func() {
		if _ = p.probe.Wait(); t.Failed() { // the test's context has killed it
			t.Logf("the probe said:\n%s", &p.stderr)
		}
	})

	var c net.Conn
	if l != nil {
		c, err = l.Accept()
	} else {
		address, _ := bufio.NewReader(output).ReadString('\n')
		c, err = dial("tcp", strings.TrimSpace(address))
	}
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(2*testenv.Patience())))
	p.Conn = c.(sdpnet.Conn)
	return p
}

func (p *peer) exchange(t *testing.T, b byte) {
	t.Helper()
	_, err := p.Write([]byte{b})
	require.NoError(t, err)
	got := make([]byte, 1)
	_, err = io.ReadFull(p, got)
	require.NoError(t, err)
	require.Equal(t, b, got[0])
}

// awaitSHM keeps the connection busy until both directions have moved.
func (p *peer) awaitSHM(t *testing.T) {
	t.Helper()
	require.Equal(t, sdpnet.SHM, sdpnet.TransportOf(p.Conn), "%v", sdpnet.InfoOf(p.Conn).PassedOver)
	testenv.Eventually(t, func() error {
		for range 500 {
			p.exchange(t, 1)
		}
		if info := sdpnet.InfoOf(p.Conn); info.Sending != sdpnet.SHM || info.Receiving != sdpnet.SHM {
			return fmt.Errorf("not on shared memory: %+v", info)
		}
		return nil
	})
}

const (
	payloadSize = 1 << 20

	// leastFast is how much of a payload must take shared memory. While its reader is held
	// up, as on a loaded machine, the rest takes TCP.
	leastFast = 4 << 10
)

// roundTrip sends payload and an end of file, and returns all that comes back.
func (p *peer) roundTrip(t *testing.T, payload []byte) []byte {
	t.Helper()
	written := make(chan error, 1)
	go func() {
		_, err := p.Write(payload)
		if err == nil {
			err = p.CloseWrite()
		}
		written <- err
	}()
	got, err := io.ReadAll(p)
	require.NoError(t, err)
	require.NoError(t, <-written)
	return got
}

// echoInTurns is echoPayload for a means that answers at once. No reader is held up for
// long, so the stream has no cause to leave its link.
func (p *peer) echoInTurns(t *testing.T) {
	t.Helper()
	p.exchange(t, 0)
	sent, got := make([]byte, 4<<10), make([]byte, 4<<10)
	for range payloadSize / len(sent) {
		rand.Read(sent)
		_, err := p.Write(sent)
		require.NoError(t, err)
		_, err = io.ReadFull(p, got)
		require.NoError(t, err)
		require.Equal(t, sent, got)
	}
	require.Empty(t, p.roundTrip(t, nil))
	p.input.Close()
	require.NoError(t, p.probe.Wait())
}

// echoPayload has the probe echo by its means, and then end.
func (p *peer) echoPayload(t *testing.T) {
	t.Helper()
	p.exchange(t, 0)
	payload := make([]byte, payloadSize)
	rand.Read(payload)
	got := p.roundTrip(t, payload)
	require.True(t, bytes.Equal(payload, got), "the echo of %d bytes differs", len(got))
	p.input.Close()
	require.NoError(t, p.probe.Wait())
}

// requireFast checks that a probe echoes over shared memory. A reader that is held up at the
// start sends the whole payload to TCP, so that is tried again.
func (tr trial) requireFast(t *testing.T) (p *peer) {
	t.Helper()
	for range 10 {
		p = tr.connect(t)
		p.awaitSHM(t)
		before := sdpnet.InfoOf(p.Conn).Paths.SHM
		p.echoPayload(t)
		after := sdpnet.InfoOf(p.Conn).Paths.SHM
		if min(after.Sent-before.Sent, after.Received-before.Received) > leastFast {
			return p
		}
	}
	require.FailNow(t, "the payload does not take shared memory")
	return nil
}

// requirePlain checks that a probe echoes as a plain program does.
func (tr trial) requirePlain(t *testing.T) {
	t.Helper()
	p := tr.connect(t)
	require.IsType(t, new(net.TCPConn), p.Conn)
	p.echoPayload(t)
}

func dialing(program ...string) trial { return trial{program: program, way: "Dial", means: "Copy"} }
