package testenv

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Nobody is a user and group with no privileges.
const Nobody = 65534

// A Spec describes a process that runs the test binary in a role; see [Main].
type Spec struct {
	Role string
	// Program, if set, runs instead of the test binary. Role then only names it in messages.
	Program string
	Args    []string
	// Env is added to the test's own environment.
	Env []string
	// UID, unless 0, is the user and group to run as. It needs root.
	UID int
	// Namespaces holds the CLONE_NEW flags of the namespaces to create. It
	// needs root. A new user namespace maps its root to UID and nothing else,
	// and mounts made in a new mount namespace stay there.
	Namespaces uintptr
	// Files become descriptors 3 and up.
	Files []*os.File
}

// A Process is a running [Spec]. It is killed when its test ends, and what it
// wrote to standard error is logged if the test failed.
type Process struct {
	t       testing.TB
	role    string
	cmd     *exec.Cmd
	input   *os.File
	output  *os.File
	lines   *bufio.Reader
	stderr  *os.File
	exited  chan struct{}
	exitErr error // set before exited is closed
}

// Start starts a process with the test's own user and namespaces.
func Start(t testing.TB, role string, args ...string) *Process {
	t.Helper()
	return Spec{Role: role, Args: args}.Start(t)
}

// Start starts the process.
func (s Spec) Start(t testing.TB) *Process {
	t.Helper()
	if s.UID != 0 || s.Namespaces != 0 {
		NeedRoot(t, "start a process as another user or in new namespaces")
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("starting %s: %v", s.Role, err)
		}
	}
	// Files, not pipes that exec copies from: Wait must not depend on the
	// process's own children, which may live on.
	stdin, input, err := os.Pipe()
	must(err)
	defer stdin.Close()
	output, stdout, err := os.Pipe()
	must(err)
	defer stdout.Close()
	stderr, err := os.CreateTemp("", "stderr")
	must(err)
	must(os.Remove(stderr.Name()))

	// Another user can run this link, though not the build directory it leads to.
	cmd := exec.Command(cmp.Or(s.Program, "/proc/self/exe"), s.Args...)
	cmd.Dir = "/"
	// A race build would otherwise sleep for a second on its way out.
	cmd.Env = append(os.Environ(), roleVariable+"="+s.Role, "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	cmd.Env = append(cmd.Env, s.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
	cmd.ExtraFiles = s.Files
	cmd.SysProcAttr = s.attributes()
	err = cmd.Start()
	if s.Namespaces != 0 && errors.Is(err, syscall.EPERM) {
		Missing(t, "needs permission to create namespaces")
	}
	must(err)

	p := &Process{
		t: t, role: s.Role, cmd: cmd, input: input, output: output,
		lines: bufio.NewReader(output), stderr: stderr, exited: make(chan struct{}),
	}
	go func() {
		p.exitErr = cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(p.Release)
	return p
}

func (s Spec) attributes() *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{
		Cloneflags: s.Namespaces &^ syscall.CLONE_NEWNS,
		// Unsharing, unlike cloning, also makes the mounts private.
		Unshareflags: s.Namespaces & syscall.CLONE_NEWNS,
	}
	switch {
	case s.Namespaces&syscall.CLONE_NEWUSER != 0:
		ids := []syscall.SysProcIDMap{{ContainerID: 0, HostID: s.UID, Size: 1}}
		attr.UidMappings, attr.GidMappings = ids, ids
		attr.Credential = &syscall.Credential{NoSetGroups: true}
	case s.UID != 0:
		attr.Credential = &syscall.Credential{Uid: uint32(s.UID), Gid: uint32(s.UID)}
	}
	return attr
}

// Release kills the process and closes the test's descriptors for it, ahead
// of the test's end.
func (p *Process) Release() {
	p.Kill()
	if text := p.Stderr(); text != "" && p.t.Failed() {
		p.t.Logf("standard error of %s:\n%s", p.role, text)
	}
	p.input.Close()
	p.output.Close()
	p.stderr.Close()
}

// PID returns the process's ID in the test's namespace.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Entries lists a folder of the process in /proc, such as "fd" or "task".
func (p *Process) Entries(folder string) []os.DirEntry {
	p.t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/%s", p.PID(), folder))
	require.NoError(p.t, err)
	return entries
}

// SocketName waits until the process listens at a Unix socket whose name has that
// prefix, and returns the name. It never returns another process's.
func (p *Process) SocketName(prefix string) (name string) {
	p.t.Helper()
	Eventually(p.t, func() (err error) {
		name, err = p.findSocket(listeningSocket, prefix)
		return err
	})
	return name
}

// These are the flags and the type of a socket, as /proc/net/unix gives them.
const (
	listeningSocket = "00010000 0001"
	datagramSocket  = "00000000 0002"
)

func (p *Process) findSocket(kind, prefix string) (name string, err error) {
	own := make(map[string]bool)
	for _, fd := range p.Entries("fd") {
		target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", p.PID(), fd.Name())) // it may have been closed
		own[target] = true
	}
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", p.PID()))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(table)) {
		f := strings.Fields(line)
		if len(f) == 8 && f[3]+" "+f[4] == kind && own["socket:["+f[6]+"]"] && strings.HasPrefix(f[7], prefix) {
			return f[7], nil
		}
	}
	return "", fmt.Errorf("%s has no such socket at %s", p.role, prefix)
}

// Stderr returns the start of what the process has written to standard error.
func (p *Process) Stderr() string {
	text := make([]byte, 32<<10)
	n, _ := p.stderr.ReadAt(text, 0)
	return string(text[:n])
}

// Send gives the process one line to [Hear], formatted as by Println.
func (p *Process) Send(words ...any) {
	p.t.Helper()
	if _, err := fmt.Fprintln(p.input, words...); err != nil {
		p.t.Fatalf("writing to %s: %v", p.role, err)
	}
}

// Line waits for the next line that the process passes to [Say].
func (p *Process) Line() string {
	p.t.Helper()
	_ = p.output.SetReadDeadline(time.Now().Add(Patience()))
	line, err := p.lines.ReadString('\n')
	if err != nil {
		p.t.Fatalf("waiting for a line from %s: %v", p.role, err)
	}
	return strings.TrimSuffix(line, "\n")
}

// Expect fails the test unless the process's next line is want.
func (p *Process) Expect(want string) {
	p.t.Helper()
	if got := p.Line(); got != want {
		p.t.Fatalf("%s said %q, want %q", p.role, got, want)
	}
}

// Wait closes the process's input and waits for it to exit. It returns the
// error of [exec.Cmd.Wait].
func (p *Process) Wait() error {
	p.t.Helper()
	p.input.Close()
	select {
	case <-p.exited:
	case <-time.After(Patience()):
		_ = p.cmd.Process.Signal(syscall.SIGQUIT) // for its stacks
		time.Sleep(time.Second)
		p.t.Fatalf("%s did not exit", p.role)
	}
	return p.exitErr
}

// Kill sends SIGKILL and waits until the process is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // it may have exited already
	<-p.exited
}

// Signal sends the process a signal.
func (p *Process) Signal(sig syscall.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(sig); err != nil {
		p.t.Fatalf("sending %v to %s: %v", sig, p.role, err)
	}
}

// Stop sends SIGSTOP and waits until every thread has stopped.
func (p *Process) Stop() {
	p.t.Helper()
	p.Signal(syscall.SIGSTOP)
	Eventually(p.t, func() error {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", p.PID()))
		for _, path := range threads {
			if stat, err := os.ReadFile(path); err == nil && !bytes.Contains(stat, []byte(") T ")) {
				return fmt.Errorf("a thread of %s still runs", p.role)
			}
		}
		return nil
	})
}

// Continue lets a stopped process run again.
func (p *Process) Continue() {
	p.t.Helper()
	p.Signal(syscall.SIGCONT)
}
