//go:build linux

package main

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"regexp"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// echoServer starts an sdpcat that sends back what it gets.
func echoServer(t *testing.T, host string) (server *program, address string) {
	server = sdpcat(t, "-lkv", host, "0")
	r, w := pipe(t)
	server.Stdin, server.Stdout = r, w
	return server, server.listening()
}

// A flow keeps a connection to an echo server busy, and checks every byte.
type flow struct {
	sdpnet.Conn
	stopped atomic.Bool
	echoed  atomic.Uint64
	failure chan error
}

func startFlow(t *testing.T, address string) *flow {
	c, err := sdpnet.Dial("tcp", address)
	f := &flow{Conn: adopt(t, c, err), failure: make(chan error, 1)}
	go func() {
		random, sent, got := rand.NewChaCha8([32]byte{}), make([]byte, 16<<10), make([]byte, 16<<10)
		var err error
		for err == nil && !f.stopped.Load() {
			n := 1 + rand.N(len(sent))
			_, _ = random.Read(sent[:n])
			if _, err = f.Write(sent[:n]); err == nil {
				_, err = io.ReadFull(f, got[:n])
			}
			if err == nil && !bytes.Equal(sent[:n], got[:n]) {
				err = fmt.Errorf("the echo differs after %d bytes", f.echoed.Load())
			}
			f.echoed.Add(uint64(n))
		}
		f.failure <- err
	}()
	t.Cleanup(func() {
		f.stopped.Store(true)
		assert.NoError(t, <-f.failure)
	})
	return f
}

// awaitPath waits until both directions have carried more bytes on a path.
func (f *flow) awaitPath(t *testing.T, path string) {
	t.Helper()
	on := func() sdpnet.PathBytes {
		p := sdpnet.InfoOf(f.Conn).Paths
		return map[string]sdpnet.PathBytes{"tcp": p.TCP, "shm": p.SHM, "rdma": p.RDMA}[path]
	}
	const more = 64 << 10
	before := on()
	testenv.Eventually(t, func() error {
		info := sdpnet.InfoOf(f.Conn)
		if now := on(); info.Sending.String() != path || info.Receiving.String() != path ||
			now.Sent < before.Sent+more || now.Received < before.Received+more {
			return fmt.Errorf("not on %s: %+v", path, info)
		}
		return nil
	})
}

// requireHeld checks that a busy stream stays on TCP for far longer than it takes to move.
func (f *flow) requireHeld(t *testing.T) {
	t.Helper()
	f.awaitPath(t, "tcp")
	before := sdpnet.InfoOf(f.Conn).Paths
	for end := time.Now().Add(300 * time.Millisecond); time.Now().Before(end); {
		f.awaitPath(t, "tcp")
	}
	after := sdpnet.InfoOf(f.Conn).Paths
	after.TCP = before.TCP
	require.Equal(t, before, after)
}

func order(t *testing.T, command string, to *program, flags ...string) *program {
	return sdpcat(t, append([]string{command, "-here", fmt.Sprint(to.Process.Pid)}, flags...)...)
}

func TestDownAndUpLoseNoByte(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		if transport == "rdma" {
			t.Setenv("SDPNET_TRANSPORTS", "rdma,tcp")
		}
		server, address := echoServer(t, testenv.Host(t, transport))
		f := startFlow(t, address)
		for range 3 {
			f.awaitPath(t, transport)
			assert.Contains(t, order(t, "down", server).output(), "1 stream put on TCP\n")
			f.requireHeld(t)
			assert.Regexp(t, `(?s)held by sdpcat down\n.*on tcp because an operator has put the stream down`,
				ls(t, "-process", fmt.Sprint(server.Process.Pid)).output())
			assert.Contains(t, order(t, "up", server).output(), "1 stream may leave TCP\n")
		}
		f.awaitPath(t, transport)
		assert.NotContains(t, ls(t, "-process", fmt.Sprint(server.Process.Pid)).output(), "held")
	})
}

func TestDownHoldsLaterStreamsOfItsPort(t *testing.T) {
	server, address := echoServer(t, "127.0.0.1")
	order(t, "down", server, "-p", portOf(address)).output()
	f := startFlow(t, address)
	f.requireHeld(t)
	assert.Contains(t, order(t, "up", server, "-p", "1").output(), "0 streams")
	assert.Contains(t, order(t, "up", server, "-net", "rdma").output(), "0 streams")
	f.requireHeld(t)
	order(t, "up", server, "-p", portOf(address)).output()
	f.awaitPath(t, "shm")

	// The dialer's end is enough too.
	self := fmt.Sprint(os.Getpid())
	sdpcat(t, "down", "-here", "-process", self, "-p", portOf(address), "-net", "shm").output()
	defer func() { sdpcat(t, "up", "-here", self).output() }()
	f.requireHeld(t)
}

func TestDownSaysWhatItCouldNotDo(t *testing.T) {
	server := sdpcat(t, "-lv", "-net", "shm", "127.0.0.1", "0")
	server.keyboard()
	say(t, dialOn(t, "shm", server.listening()), "hello")
	await(t, &server.stdout, "hello")
	assert.Contains(t, order(t, "down", server).output(), "0 streams put on TCP, but not 1 direct connection\n")

	for _, args := range [][]string{{"down"}, {"up", "-all", "1"}, {"down", "1", "2"}, {"down", "-p", "x"}} {
		assert.Equal(t, exitUsage, sdpcat(t, args...).status(), args)
	}
	absent := sdpcat(t, "down", "-here", "no-such-program")
	assert.Equal(t, exitFailure, absent.status())
	assert.Contains(t, absent.stderr.String(), "no-such-program did not answer")

	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	testenv.Eventually(t, func() error {
		if p := order(t, "up", server); p.status() != exitFailure {
			return fmt.Errorf("it said %s", &p.stdout)
		}
		return nil
	})
}

func TestOnlyRootAndTheOwnerAreObeyed(t *testing.T) {
	isolate(t, true)
	const owner, stranger = 65533, 65532
	server := sdpcat(t, "-lv", "127.0.0.1", "0").as(owner)
	server.listening()
	held := func() bool { return len(listed(t, ls(t, "-json"))[server.Process.Pid].Orders) > 0 }

	assert.Equal(t, exitFailure, order(t, "down", server).as(stranger).status())
	assert.False(t, held())
	sdpcat(t, "down", "-here", "another-name").status()
	assert.False(t, held())

	// The process checks too, and does not rely on sdpcat.
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	require.NoError(t, err)
	socket := string(regexp.MustCompile(`@sdpnet-ls/\w+`).Find(table))
	send := func(uid uint32) string {
		p := sdpcat(t, "-U", socket).reading(`{"order": {"down": true}}`).as(uid)
		p.status()
		return p.stdout.String()
	}
	assert.Empty(t, send(stranger))
	assert.False(t, held())
	assert.Contains(t, send(owner), `"outcome"`)
	assert.True(t, held())

	sdpcat(t, "up", "-here", "-all").output()
	assert.False(t, held())
	sdpcat(t, "down", "exe").as(owner).output()
	assert.True(t, held())
}
