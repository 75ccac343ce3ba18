//go:build linux

package fault

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A relay stands between whoever comes to one Unix socket and another. It passes
// on every byte and descriptor, and keeps the shared memory that it sees.
type relay struct {
	mu       sync.Mutex
	segments [][]byte
}

// startRelay listens at from, and connects each comer to to.
func startRelay(from, to string) (*relay, error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: from})
	if err != nil {
		return nil, err
	}
	r := new(relay)
	go func() {
		for a, err := l.AcceptUnix(); err == nil; a, err = l.AcceptUnix() {
			b, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: to})
			if err != nil {
				a.Close()
				continue
			}
			go r.pass(a, b)
			go r.pass(b, a)
		}
	}()
	return r, nil
}

// displace moves a socket file aside, and relays to it from its old name.
func displace(path string) (*relay, error) {
	if err := os.Rename(path, path+".real"); err != nil {
		return nil, err
	}
	r, err := startRelay(path, path+".real")
	return r, errors.Join(err, os.Chmod(path, 0o777))
}

func (r *relay) pass(to, from *net.UnixConn) {
	defer to.Close()
	data, rights := make([]byte, 4096), make([]byte, unix.CmsgSpace(64))
	for {
		n, rightsLen, _, _, err := from.ReadMsgUnix(data, rights)
		if err != nil || n == 0 {
			return
		}
		messages, _ := unix.ParseSocketControlMessage(rights[:rightsLen])
		var fds []int
		for _, m := range messages {
			more, _ := unix.ParseUnixRights(&m)
			fds = append(fds, more...)
		}
		_, _, _ = to.WriteMsgUnix(data[:n], rights[:rightsLen], nil) // the other direction sees a failure
		for _, fd := range fds {
			r.keep(fd)
			unix.Close(fd)
		}
	}
}

func (r *relay) keep(fd int) {
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return
	}
	memory, err := unix.Mmap(fd, 0, int(st.Size), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		panic(err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.segments = append(r.segments, memory)
}

// loot returns the count of segments, and of those that hold any of the first
// bytes of a round trip's stream.
func (r *relay) loot() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	legible := 0
	for _, memory := range r.segments {
		if bytes.Contains(memory, testnet.Stream{ID: 1}.Peek(32)) {
			legible++
		}
	}
	return fmt.Sprint(len(r.segments), legible)
}

// The relay is faithful, so the two ends make a link that works. Only its proof
// can tell them that a third process maps it.
func TestContainerThatRelaysGetsNoStream(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	client, server, thief := n.pod(1, 2).start(stranger, eager), n.pod(1, 3).start(stranger, eager), n.pod(1, 4).start(0)
	client.do("dial", testnet.Auto, server.do("listen", testnet.Auto, "10.88.1.3:0"))
	name := n.socketFileOf(client)
	n.awaitName(name)
	thief.do("displace", "/volume/"+name)
	server.do("accept")
	server.do("echo")
	testenv.Eventually(t, func() error {
		client.do("round-trip", 1000)
		if paths := server.do("path") + "; " + client.do("path"); !strings.Contains(paths, "did not show") {
			return fmt.Errorf("neither end has refused the link: %s", paths)
		}
		return nil
	})
	for range 20 {
		client.do("round-trip", 1000)
	}
	var segments, legible int
	_, err := fmt.Sscan(thief.do("relayed"), &segments, &legible)
	require.NoError(t, err)
	require.Positive(t, segments)
	require.Zero(t, legible)

	thief.Kill()
	client.do("move-up")
}

// The thief claims a greeting for the only address that the plain client can have.
func TestContainerCannotMakeAServerGreetAPlainClient(t *testing.T) {
	t.Parallel()
	n := newNode(t, sharedDirectory(t))
	here, thief := n.pod(1, 2), n.pod(1, 4).start(0)
	sysctl(t, here.Network, "ipv4/ip_local_port_range", "40000 40000")
	token := strings.Repeat("ab", 16)
	require.NoError(t, os.Symlink(token, filepath.Join(n.directory, "10.88.1.2:40000")))
	thief.do("squat", "unix", "/volume/"+token)
	_, address := n.pod(1, 3).serve(0, testnet.Auto, eager)
	here.start(stranger).staysOnTCP("tcp", address)
	require.Equal(t, "0", thief.do("loot"))
}
