package sdprun

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

const (
	enableVariable = "SDPNET_TEST_SDPRUN"

	// folderVariable names what install has written. It is set inside the namespace.
	folderVariable = "SDPNET_TEST_SDPRUN_FOLDER"

	strict    = "-Wall -Wextra -Wconversion -Wshadow -Werror"
	sanitized = strict + " -g -fsanitize=address,undefined -fno-sanitize-recover=all"

	python = "/usr/bin/python3"

	// Where both ends are under sdprun, a busy machine would otherwise keep them on TCP.
	forced = "SDPNET_TEST_MOVE=eager"
)

var folder = os.Getenv(folderVariable)

func TestMain(m *testing.M) {
	switch {
	case os.Getenv(enableVariable) != "1":
		fmt.Println("skipped: set", enableVariable+"=1")
	case folder == "":
		if err := installAndIsolate(); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
	default:
		if err := testenv.LoopbackUp(); err != nil {
			panic(err)
		}
		config.SetMoves(testenv.Eager) // so our Writes bear with a reader on a busy machine
		m.Run()
	}
}

// installAndIsolate runs the tests as the first process of new namespaces, so that their
// end is the end of all that they have started.
func installAndIsolate() error {
	dir, err := os.MkdirTemp("", "sdprun")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	build := exec.Command("sh", "-ec", `chmod 755 "$0"
		go build -tags sdpnet_moves -o "$0/" ../../cmd/sdprun
		go test -vet=off -tags shimmed -c -o "$0/" ../parity
		CFLAGS=$1 "$0/sdprun" -install "$0/plain"
		CFLAGS=$2 "$0/sdprun" -install "$0/sanitized"`, dir, strict, sanitized)
	tests := exec.Command("unshare", append([]string{"--net", "--pid", "--kill-child", "--mount-proc"}, os.Args...)...)
	tests.Env = append(os.Environ(), folderVariable+"="+dir)
	for _, cmd := range []*exec.Cmd{build, tests} {
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			return err
		}
	}
	return nil
}

// shimmed returns a command under sdprun.
func shimmed(args ...string) *exec.Cmd {
	return exec.Command(filepath.Join(folder, "plain", "sdprun"), args...)
}

// checked is shimmed with the sanitizers, whose library then comes behind the shim.
func checked(args ...string) *exec.Cmd {
	return with(exec.Command(filepath.Join(folder, "sanitized", "sdprun"), args...), "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0")
}

func with(cmd *exec.Cmd, env ...string) *exec.Cmd {
	cmd.Env = append(cmd.Environ(), env...)
	return cmd
}

func forceMoves(t *testing.T) {
	name, value, _ := strings.Cut(forced, "=")
	t.Setenv(name, value)
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	p := start(t, cmd)
	require.NoError(t, p.wait())
	return p.String()
}

// A process keeps what it prints.
type process struct {
	*exec.Cmd
	t     *testing.T
	ended chan struct{}
	err   error

	mu   sync.Mutex
	text bytes.Buffer
}

func start(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{Cmd: cmd, t: t, ended: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = p, p, time.Second
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.Setpgid = true
	require.NoError(t, cmd.Start())
	go func() {
		defer close(p.ended)
		p.err = cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if <-p.ended; t.Failed() {
			text := p.String()
			t.Logf("%v printed:\n%s", cmd.Args, text[max(len(text)-4000, 0):])
		}
	})
	return p
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.Write(b)
}

func (p *process) String() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.String()
}

func (p *process) wait() error {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-time.After(4 * testenv.Patience()):
		p.t.Fatalf("%v has not ended", p.Args)
	}
	return p.err
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(testenv.Patience()); !holds(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "waited in vain until %s", what)
	}
}

var lastPort atomic.Int32

func newPort() string { return strconv.Itoa(int(10000 + lastPort.Add(1))) }

// awaitSign waits until a listener is there, and says that it is ours.
func awaitSign(t *testing.T, port string) {
	t.Helper()
	dial(t, port).Close()
}

type client struct {
	sdpnet.Conn
	*bufio.Reader
}

func (c client) Read(p []byte) (int, error)         { return c.Reader.Read(p) }
func (c client) WriteTo(w io.Writer) (int64, error) { return c.Reader.WriteTo(w) }

func newClient(t *testing.T, c net.Conn) client {
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(testenv.Patience())))
	return client{c.(sdpnet.Conn), bufio.NewReader(c)}
}

func dial(t *testing.T, port string) (c client) {
	t.Helper()
	eventually(t, "a listener of ours is on port "+port, func() bool {
		conn, err := sdpnet.Dial("tcp", "127.0.0.1:"+port)
		if err == nil {
			c = newClient(t, conn)
		}
		return err == nil && sdpnet.TransportOf(conn) == sdpnet.SHM
	})
	return c
}

// moveUp repeats a round trip until a few in a row have been on shared memory, both ways.
func (c client) moveUp(t *testing.T, trip func()) {
	t.Helper()
	for end, run := time.Now().Add(testenv.Patience()), 0; run < 3; run++ {
		before := c.onTCP()
		if trip(); c.onTCP() != before {
			run = -1
		}
		require.True(t, time.Now().Before(end), "the stream has not moved: %+v", sdpnet.InfoOf(c.Conn))
	}
}

func (c client) onTCP() uint64 {
	bytes := sdpnet.InfoOf(c.Conn).Paths.TCP
	return bytes.Sent + bytes.Received
}

// onLinks counts the bytes that sdpcat would show on shared memory, for a PID or a name.
func onLinks(t *testing.T, process any) (bytes uint64) {
	listed, err := status.Ask(context.Background(), status.Query{Process: fmt.Sprint(process), OnlyStats: true})
	require.NoError(t, err)
	for _, p := range listed {
		bytes += p.Bytes.SHM
	}
	return bytes
}

func awaitLinks(t *testing.T, process any, more uint64) {
	t.Helper()
	before := onLinks(t, process)
	eventually(t, fmt.Sprint(process, " uses shared memory"), func() bool { return onLinks(t, process) > before+more })
}

// openFolder is one that a server's own user may use.
func openFolder(t *testing.T) string {
	dir, err := os.MkdirTemp(folder, "")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o777))
	return dir
}
