//go:build linux

package rxe

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// patience is a watchdog against hangs. The guests are emulated, and may share
// their processors with much else.
const patience = 3 * time.Minute

// roles are programs for the guests, which run them as "peer ROLE ARG...".
var roles = map[string]testenv.Role{"agent": agent}

func TestMain(m *testing.M) {
	if os.Getenv("SDPNET_TEST_ROLE") != "" {
		testenv.Main(m, roles)
	}
	status := m.Run()
	pair.stop()
	os.Exit(status)
}

// machines are the two guests, and the folder that they share with us.
type machines struct {
	user     *testing.T
	spoiled  bool // by the test, so the next needs new guests
	dir      string
	vm       *exec.Cmd
	exited   chan struct{}
	said     strings.Builder // by vm; read it once that has exited
	one, two guest
}

var pair machines

// guest is one of them. Its PATH has sdpcat and peer.
type guest struct {
	addr, addr6 string
	jobs        string // folder
	started     int
}

// guests returns the two guests, which it boots the first time.
func guests(t *testing.T) (one, two *guest) {
	t.Helper()
	if os.Getenv("SDPNET_TEST_GUESTS") != "1" {
		t.Skip("needs two Soft-RoCE guests: run scripts/test-rxe")
	}
	if pair.user == nil {
		pair.user = t
		t.Cleanup(func() {
			if pair.user = nil; t.Failed() {
				t.Log(pair.consoles())
			}
			if t.Failed() || pair.spoiled {
				pair.stop() // what it left behind must not fail the others
			}
		})
	}
	if pair.vm == nil {
		require.NoError(t, pair.boot())
	}
	return &pair.one, &pair.two
}

func (m *machines) boot() (err error) {
	if m.dir, err = os.MkdirTemp("/tmp", "rxe-guests"); err != nil {
		return err
	}
	bin, out := filepath.Join(m.dir, "bin"), filepath.Join(m.dir, "out")
	m.one = guest{addr: "192.0.2.1", addr6: "fd00:5d9::1", jobs: filepath.Join(out, "1.jobs")}
	m.two = guest{addr: "192.0.2.2", addr6: "fd00:5d9::2", jobs: filepath.Join(out, "2.jobs")}
	self, err := os.ReadFile("/proc/self/exe")
	peer := "#!/bin/sh\nexport SDPNET_TEST_ROLE=$1\nshift\nexec " + bin + "/tests \"$@\"\n"
	err = errors.Join(err, os.Chmod(m.dir, 0o755), os.Mkdir(bin, 0o755),
		os.MkdirAll(m.one.jobs, 0o755), os.MkdirAll(m.two.jobs, 0o755),
		os.WriteFile(bin+"/tests", self, 0o755), os.WriteFile(bin+"/peer", []byte(peer), 0o755))
	if err != nil {
		return err
	}
	if text, err := exec.Command("go", "build", "-o", bin, "../../cmd/sdpcat").CombinedOutput(); err != nil {
		return fmt.Errorf("building sdpcat: %w: %s", err, text)
	}
	vm := exec.Command("../../scripts/rxe-vm", "peer agent $OUT/1.jobs", "peer agent $OUT/2.jobs")
	vm.Env = append(os.Environ(), "RXE_OUT="+out, "RXE_TIMEOUT=3600", "PATH="+bin+":"+os.Getenv("PATH"))
	vm.Stdout, vm.Stderr = &m.said, &m.said
	vm.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	if err := vm.Start(); err != nil {
		return err
	}
	m.vm, m.exited = vm, make(chan struct{})
	go func() {
		_ = vm.Wait() // said has the reason
		close(m.exited)
	}()
	return m.await("the guests to boot", func() bool { return exists(m.one.jobs+"/ready") && exists(m.two.jobs+"/ready") })
}

// consoles returns the last of what the kernels have said.
func (m *machines) consoles() (all string) {
	for _, name := range []string{"1.console", "2.console"} {
		if text, _ := os.ReadFile(filepath.Join(m.dir, "out", name)); len(text) > 0 {
			all += fmt.Sprintf("%s:\n%s\n", name, text[max(len(text)-8<<10, 0):])
		}
	}
	return all
}

func (m *machines) stop() {
	if m.vm != nil {
		_ = m.vm.Process.Signal(syscall.SIGTERM)
		<-m.exited
	}
	if m.dir != "" {
		_ = os.RemoveAll(m.dir)
	}
	*m = machines{}
}

func (m *machines) await(what string, done func() bool) error {
	for giveUp := time.After(patience); !done(); {
		select {
		case <-m.exited:
			return fmt.Errorf("the guests stopped while we waited for %s: %s", what, m.said.String())
		case <-giveUp:
			return fmt.Errorf("waited %v for %s", patience, what)
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func publish(path, text string) error {
	if err := os.WriteFile(path+".tmp", []byte(text), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}

// agent runs in each guest. It starts the scripts that appear in a folder, each
// as a process group, and leaves their ID, output and status beside them.
func agent(args []string) error {
	if err := errors.Join(os.Unsetenv("SDPNET_TEST_ROLE"), publish(args[0]+"/ready", "")); err != nil {
		return err
	}
	for n := 1; ; n++ {
		base := filepath.Join(args[0], strconv.Itoa(n))
		for !exists(base + ".sh") {
			time.Sleep(50 * time.Millisecond)
		}
		out, err := os.OpenFile(base+".out", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
		if err != nil {
			return err
		}
		cmd := exec.Command("bash", "-e", "-o", "pipefail", base+".sh")
		cmd.Dir, cmd.Stdout, cmd.Stderr = os.TempDir(), out, out
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		if err := cmd.Start(); err != nil {
			return err
		}
		out.Close()
		if err := publish(base+".pid", strconv.Itoa(cmd.Process.Pid)); err != nil {
			return err
		}
		go func() {
			_ = cmd.Wait()
			_ = publish(base+".status", strconv.Itoa(cmd.ProcessState.ExitCode()))
		}()
	}
}

// job is a script that runs in a guest, under bash -e -o pipefail.
type job struct {
	t      *testing.T
	g      *guest
	script string
	base   string
	seen   int // of the output, by expect
}

// start runs a script, which is killed if it outlives the test.
func (g *guest) start(t *testing.T, format string, args ...any) *job {
	t.Helper()
	g.started++
	j := &job{t: t, g: g, script: fmt.Sprintf(format, args...), base: filepath.Join(g.jobs, strconv.Itoa(g.started))}
	require.NoError(t, publish(j.base+".sh", j.script))
	t.Cleanup(func() {
		if j.running() && t.Failed() {
			g.started++
			quit := fmt.Sprintf("kill -QUIT -- -$(cat $OUT/%s/%s.pid)", filepath.Base(g.jobs), filepath.Base(j.base))
			_ = publish(filepath.Join(g.jobs, strconv.Itoa(g.started)+".sh"), quit)
			time.Sleep(2 * time.Second) // for Go's stacks; the guests are about to be stopped
		} else if j.running() && !pair.spoiled {
			j.signal("KILL")
			j.wait()
		}
		if t.Failed() && j.output() != "" {
			t.Logf("%s$ %s\n%s", g.addr, j.script, j.output())
		}
	})
	return j
}

// run runs a script that must succeed, and returns its output.
func (g *guest) run(t *testing.T, format string, args ...any) string {
	t.Helper()
	return g.start(t, format, args...).succeeds()
}

// change runs a script now, and another when the test ends.
func (g *guest) change(t *testing.T, do, undo string) {
	t.Helper()
	t.Cleanup(func() { g.run(t, "%s", undo) })
	g.run(t, "%s", do)
}

func (j *job) running() bool { return !exists(j.base + ".status") }

// output is standard output and standard error, so far.
func (j *job) output() string {
	text, _ := os.ReadFile(j.base + ".out")
	return string(text)
}

func (j *job) number(suffix string) int {
	j.t.Helper()
	require.NoError(j.t, pair.await(suffix+" of "+j.script, func() bool { return exists(j.base + suffix) }))
	text, err := os.ReadFile(j.base + suffix)
	require.NoError(j.t, err)
	n, err := strconv.Atoi(string(text))
	require.NoError(j.t, err)
	return n
}

// wait returns the exit status.
func (j *job) wait() int {
	j.t.Helper()
	return j.number(".status")
}

func (j *job) succeeds() string {
	j.t.Helper()
	require.Zero(j.t, j.wait(), "status of %s", j.script)
	return j.output()
}

// signal sends a signal to the script's process group.
func (j *job) signal(name string) {
	j.t.Helper()
	j.g.run(j.t, "kill -%s -- -%d || true", name, j.number(".pid"))
}

// expect waits for the next line that contains prefix, and returns what follows
// that on the line.
func (j *job) expect(prefix string) string {
	j.t.Helper()
	var line string
	var found bool
	require.NoError(j.t, pair.await(strconv.Quote(prefix)+" from "+j.script, func() bool {
		running, text := j.running(), j.output()
		_, rest, _ := strings.Cut(text[j.seen:], prefix)
		if line, rest, found = strings.Cut(rest, "\n"); found {
			j.seen = len(text) - len(rest)
		}
		return found || !running
	}))
	require.True(j.t, found, "%s ended without printing %q", j.script, prefix)
	return strings.TrimSpace(line)
}

var lastPort = 7000

// newPort returns a port that no other test uses.
func newPort() int {
	lastPort++
	return lastPort
}

// asNobody goes before a command, to run it with no privileges and the usual
// memlock limit of 8 MiB.
const asNobody = "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups"

// addDevice restores a guest's device, if a test has deleted it.
const addDevice = `[ -e /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev eth0; chmod a+rw /dev/infiniband/*`
