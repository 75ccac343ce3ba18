package testenv

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// PestRole is the name under which a TestMain must give [RunPest] to [Main].
const PestRole = "pest"

// A Pest is another user's process, which calls at the Unix sockets of a process that
// the test has started. What it has sent stays open until it is killed.
type Pest struct{ *Process }

// StartPest starts a pest in the namespace, as the given user.
func (n *Network) StartPest(uid int) (p Pest) {
	n.t.Helper()
	n.Inside(func() { p.Process = Spec{Role: PestRole, UID: uid}.Start(n.t) })
	return p
}

// Idle makes n calls at the victim's socket whose name has that prefix, and sends nothing.
func (p Pest) Idle(victim *Process, prefix string, n int) {
	p.t.Helper()
	p.Send(victim.SocketName(prefix), "idle", n)
	p.Expect("done")
}

// Plague sends n descriptors whose close blocks to the victim's socket whose name has
// that prefix, and waits until one does block.
func (p Pest) Plague(victim *Process, prefix string, n int) {
	p.t.Helper()
	// Some sockets come and go, so only a stopped victim is sure to keep the one that is found.
	var name string
	Eventually(p.t, func() (err error) {
		victim.Stop()
		if name, err = victim.findSocket(listeningSocket, prefix); err != nil {
			victim.Continue()
		}
		return err
	})
	p.Send(name, "linger", n)
	p.Expect("done")
	victim.Continue()
	Eventually(p.t, func() error {
		if victim.closingThreads() == 0 {
			return errors.New("no close blocks, so nothing is tested")
		}
		return nil
	})
}

// RequireRefused sends a descriptor whose close blocks to the victim's datagram socket
// whose name has that prefix, and checks that the kernel does not deliver it.
func (p Pest) RequireRefused(victim *Process, prefix string) {
	p.t.Helper()
	name, err := victim.findSocket(datagramSocket, prefix)
	require.NoError(p.t, err)
	p.Send(name, "datagram", 1)
	p.Expect(unix.EPIPE.Error())
}

// RequireUnharmed checks that a pest's victim has few threads and descriptors.
func RequireUnharmed(t testing.TB, victim *Process) {
	t.Helper()
	time.Sleep(200 * time.Millisecond) // for it to take in what it would
	require.LessOrEqual(t, victim.closingThreads(), 4, "threads inside close")
	require.Less(t, len(victim.Entries("task")), 40, "threads")
	require.Less(t, len(victim.Entries("fd")), 200, "descriptors")
}

// closingThreads counts the threads that are inside close.
func (p *Process) closingThreads() (n int) {
	for _, thread := range p.Entries("task") {
		call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/syscall", p.PID(), thread.Name()))
		if strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_CLOSE, " ")) {
			n++
		}
	}
	return n
}

// RunPest is the [Role] of a [Pest].
func RunPest([]string) error {
	var p pestState
	for line, ok := Hear(); ok; line, ok = Hear() {
		var name, how string
		var n int
		if _, err := fmt.Sscan(line, &name, &how, &n); err != nil {
			return err
		}
		if err := p.call(name, how, n); err != nil {
			Say(err)
		} else {
			Say("done")
		}
	}
	return nil
}

// A pestState is the state of a pest's process.
type pestState struct {
	sink net.Listener // which never accepts
}

// lingering returns a socket whose last close blocks until the pest has gone.
func (p *pestState) lingering() (fd int, err error) {
	if p.sink == nil {
		if p.sink, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return -1, err
		}
	}
	if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return -1, err
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 128<<10),
		unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: p.sink.Addr().(*net.TCPAddr).Port}),
		unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 3600}))
	for full := err != nil; !full; {
		full = unix.Send(fd, make([]byte, 64<<10), unix.MSG_DONTWAIT) != nil
	}
	return fd, err
}

// call connects to a name n times, and never hangs up. With "linger" it sends such a socket
// each time. The process there should be stopped meanwhile, so that its close is the last.
// "datagram" is the same for a datagram socket.
func (p *pestState) call(name, how string, n int) error {
	kind := unix.SOCK_STREAM
	if how == "datagram" {
		kind = unix.SOCK_DGRAM
	}
	for i := range n {
		c, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err == nil {
			err = unix.Connect(c, &unix.SockaddrUnix{Name: name})
		}
		if err == nil && how != "idle" {
			var fd int
			if fd, err = p.lingering(); err == nil {
				// One descriptor or several, with an ordinary byte or an urgent one.
				rights := unix.UnixRights(slices.Repeat([]int{fd}, 1+i%2)...)
				if i%3 != 2 || unix.Sendmsg(c, []byte{'s'}, rights, nil, unix.MSG_OOB) != nil {
					err = unix.Sendmsg(c, []byte{'s'}, rights, nil, 0)
				}
				if err == nil { // otherwise this close would be the last, and block
					unix.Close(fd)
				}
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
