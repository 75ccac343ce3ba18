//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// asSdpcat makes the test binary run main, so that the tests can use the real
// program on a machine that has no compiler.
const asSdpcat = "SDPCAT_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asSdpcat) != "" {
		main()
		os.Exit(0)
	}
	testenv.AwaitFastPaths()
	os.Exit(m.Run())
}

type transcript struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (t *transcript) Write(b []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.buf.Write(b)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.buf.String()
}

// A program is one run of sdpcat. Its Cmd may be changed until it is started.
type program struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr transcript
	exited         chan struct{}
}

func sdpcat(t *testing.T, args ...string) *program {
	// Another user can run this link, though not the path that it leads to.
	p := &program{Cmd: exec.Command("/proc/self/exe", args...), t: t, exited: make(chan struct{})}
	p.Dir, p.Stdout, p.Stderr = "/", &p.stdout, &p.stderr
	p.Env = append(os.Environ(), asSdpcat+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	p.SysProcAttr = &syscall.SysProcAttr{}
	return p
}

func (p *program) as(uid uint32) *program {
	testenv.NeedRoot(p.t, "run sdpcat as another user")
	p.SysProcAttr.Credential = &syscall.Credential{Uid: uid, Gid: uid}
	return p
}

func (p *program) with(env ...string) *program {
	p.Env = append(p.Env, env...)
	return p
}

// inShell makes p a run of script, in which "$0" "$@" is the sdpcat command.
func (p *program) inShell(script string) *program {
	self, err := os.Executable()
	require.NoError(p.t, err)
	p.Path, p.Args = "/bin/sh", append([]string{"sh", "-c", script, self}, p.Args[1:]...)
	return p
}

// into sends p's output to a new file, and returns a function that reads it.
func (p *program) into() func() string {
	f, err := os.Create(filepath.Join(p.t.TempDir(), "output"))
	require.NoError(p.t, err)
	p.t.Cleanup(func() { f.Close() })
	p.Stdout = f
	return func() string {
		b, err := os.ReadFile(f.Name())
		require.NoError(p.t, err)
		return string(b)
	}
}

func (p *program) reading(input string) *program {
	p.Stdin = bytes.NewBufferString(input)
	return p
}

// keyboard gives p an input that stays open until the test closes it.
func (p *program) keyboard() *os.File {
	r, w := pipe(p.t)
	p.Stdin = r
	return w
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

func (p *program) start() *program {
	p.t.Helper()
	require.NoError(p.t, p.Start())
	go func() {
		_ = p.Wait() // status reports it
		close(p.exited)
	}()
	p.t.Cleanup(func() {
		_ = p.Process.Kill()
		<-p.exited
		if p.t.Failed() {
			p.t.Logf("standard error of sdpcat %v:\n%s", p.Args[1:], &p.stderr)
		}
	})
	return p
}

// status waits for p to exit, and starts it first if need be.
func (p *program) status() int {
	p.t.Helper()
	if p.Process == nil {
		p.start()
	}
	select {
	case <-p.exited:
	case <-time.After(4 * testenv.Patience()):
		_ = p.Process.Signal(syscall.SIGQUIT) // for its stacks
		<-p.exited
		p.t.Fatalf("sdpcat %v did not exit", p.Args[1:])
	}
	return p.ProcessState.ExitCode()
}

// output runs p to a clean end, and returns what it printed.
func (p *program) output() string {
	p.t.Helper()
	require.Zero(p.t, p.status())
	return p.stdout.String()
}

// await waits for a match of pattern in text, and returns its last group.
func await(t *testing.T, text fmt.Stringer, pattern string) string {
	t.Helper()
	var match []string
	testenv.Eventually(t, func() error {
		if match = regexp.MustCompile(pattern).FindStringSubmatch(text.String()); match == nil {
			return fmt.Errorf("no %q in %q", pattern, text)
		}
		return nil
	})
	return match[len(match)-1]
}

// listening starts p, and returns the address that it says it listens on.
func (p *program) listening() string {
	p.t.Helper()
	return await(p.t, &p.start().stderr, `listening on (\S+)\n`)
}

// A peer is the test's own listener, on exactly one transport.
type peer struct {
	t *testing.T
	net.Listener
}

func listenOn(t *testing.T, transport string) peer {
	l, err := route{Name: transport, Address: anyPort(t, transport)}.listen()
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return peer{t, l}
}

func anyPort(t *testing.T, transport string) string {
	return net.JoinHostPort(testenv.Host(t, transport), "0")
}

func (p peer) address() string { return p.Addr().String() }

func (p peer) accept() sdpnet.Conn {
	p.t.Helper()
	require.NoError(p.t, p.Listener.(sdpnet.Listener).SetDeadline(time.Now().Add(testenv.Patience())))
	c, err := p.Accept()
	return adopt(p.t, c, err)
}

func dialOn(t *testing.T, transport, address string) sdpnet.Conn {
	t.Helper()
	c, err := route{Name: transport, Address: address}.dial(t.Context())
	return adopt(t, c, err)
}

func adopt(t *testing.T, c net.Conn, err error) sdpnet.Conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(testenv.Patience())))
	return c.(sdpnet.Conn)
}

// closedPort returns a loopback address that is held, but not listened on.
func closedPort(t *testing.T) string {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	require.NoError(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	sa, err := unix.Getsockname(fd)
	require.NoError(t, err)
	return fmt.Sprintf("127.0.0.1:%d", sa.(*unix.SockaddrInet4).Port)
}

func say(t *testing.T, w io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
}

func hear(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func hearToEnd(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func hearReset(t *testing.T, r io.Reader) {
	t.Helper()
	_, err := io.Copy(io.Discard, r)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

// terminal returns a pseudo-terminal and what gets written to it.
func terminal(t *testing.T) (*os.File, *transcript) {
	tty, _, screen := terminalWithKeys(t)
	return tty, screen
}

func terminalWithKeys(t *testing.T) (tty, master *os.File, screen *transcript) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if errors.Is(err, os.ErrNotExist) {
		testenv.Missing(t, "needs pseudo-terminals")
	}
	require.NoError(t, err)
	t.Cleanup(func() { master.Close() })
	require.NoError(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	tty, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", n), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { tty.Close() })
	screen = new(transcript)
	go func() { _, _ = io.Copy(screen, master) }()
	return tty, master, screen
}
