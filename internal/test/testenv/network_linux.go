package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const threadNetwork = "/proc/thread-self/ns/net"

// A Network is a network namespace that lasts as long as its test.
type Network struct {
	t    testing.TB
	file *os.File
}

// NewNetwork makes a network namespace that has only loopback, which is up. It
// ends the test as in [Missing] where that is not allowed.
func NewNetwork(t testing.TB) *Network {
	t.Helper()
	NeedRoot(t, "create a network namespace")
	n := &Network{t: t}
	err := onThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		n.file, err = os.Open(threadNetwork)
		return errors.Join(err, LoopbackUp())
	})
	if errors.Is(err, unix.EPERM) {
		Missing(t, "needs permission to create namespaces")
	}
	if err != nil {
		t.Fatalf("creating a network namespace: %v", err)
	}
	t.Cleanup(func() { n.file.Close() })
	return n
}

// onThread runs f on the calling goroutine, between enter and a return to the
// thread's own network namespace. If f ends the goroutine, the thread ends too.
func onThread(enter, f func() error) error {
	runtime.LockOSThread()
	home, err := os.Open(threadNetwork)
	if err == nil {
		defer home.Close()
		err = enter()
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	err = f()
	if stuck := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); stuck != nil {
		return stuck
	}
	runtime.UnlockOSThread()
	return err
}

// Inside runs f in the namespace. The sockets and processes that f makes on its
// own goroutine stay there.
func (n *Network) Inside(f func()) {
	n.t.Helper()
	enter := func() error { return unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET) }
	if err := onThread(enter, func() error { f(); return nil }); err != nil {
		n.t.Fatalf("entering a network namespace: %v", err)
	}
}

// Path names the namespace to programs such as ip.
func (n *Network) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.file.Fd()) }

// Run is [Run] in the namespace.
func (n *Network) Run(command, format string, args ...any) {
	n.t.Helper()
	n.Inside(func() { Run(n.t, command, format, args...) })
}

// Run runs a command, such as "nft -f -", with the formatted text as its input.
func Run(t testing.TB, command, format string, args ...any) {
	t.Helper()
	words, input := strings.Fields(command), fmt.Sprintf(format, args...)
	cmd := exec.Command(Program(t, words[0]), words[1:]...)
	cmd.Stdin = strings.NewReader(input + "\n")
	if text, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s, given %q: %v: %s", command, input, err, text)
	}
}

// LoopbackUp readies the calling thread's new network namespace.
func LoopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
