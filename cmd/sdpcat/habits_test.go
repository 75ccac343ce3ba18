//go:build linux

package main

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func portOf(address string) string { return address[strings.LastIndex(address, ":")+1:] }

func TestAddressFamilies(t *testing.T) {
	address := sdpcat(t, "-4lkvnp", "0").listening()
	assert.Regexp(t, `^0\.0\.0\.0:`, address)
	assert.Zero(t, sdpcat(t, "-4z", "localhost", portOf(address)).status())
	assert.Equal(t, exitFailure, sdpcat(t, "-6z", "127.0.0.1", portOf(address)).status())

	if l, err := net.Listen("tcp6", "[::1]:0"); err != nil {
		t.Skip("this machine has no IPv6")
	} else {
		l.Close()
	}
	port := portOf(sdpcat(t, "-6lkv", "0").listening())
	assert.Zero(t, sdpcat(t, "-6zn", "::1", port).status())
	assert.Equal(t, exitFailure, sdpcat(t, "-4z", "::1", port).status())
}

func TestLocalAddressAndPort(t *testing.T) {
	assert.Regexp(t, `^127\.0\.0\.2:`, sdpcat(t, "-lvn", "-s", "127.0.0.2", "-p", "0").listening())

	free := listenOn(t, "tcp")
	free.Close()
	port := portOf(free.address())
	for range 2 { // the second finds the port in TIME_WAIT
		l := listenOn(t, "tcp")
		p := sdpcat(t, "-s", "127.0.0.3", "-p", port, l.address()).start()
		c := l.accept()
		assert.Equal(t, "127.0.0.3:"+port, c.RemoteAddr().String())
		hearToEnd(t, c, "")
		c.Close()
		assert.Zero(t, p.status())
	}
}

func TestScan(t *testing.T) {
	isolate(t, true) // so that the ports nearby are closed
	const open = "7002"
	sdpcat(t, "-lkv", "127.0.0.1", open).listening()
	p := sdpcat(t, "-zv", "127.0.0.1", "7001-7003", "7010")
	assert.Empty(t, p.output())
	assert.Regexp(t, `(?s):7001: .*refused.*connected to 127.0.0.1:7002.*:7003: .*refused.*:7010: .*refused`, p.stderr.String())

	p = sdpcat(t, "-z", "127.0.0.1", "7001-7003")
	assert.Zero(t, p.status())
	assert.Empty(t, p.stderr.String())
	p = sdpcat(t, "-z", "127.0.0.1", "7003-7005")
	assert.Equal(t, exitFailure, p.status())
	assert.Equal(t, "sdpcat: none of the 3 ports is open\n", p.stderr.String())
}

func TestRefusedFlagsSayWhy(t *testing.T) {
	for line, why := range map[string]string{"-lu 1": "only streams", "-lvnp 1 -e /bin/sh": "runs none"} {
		p := sdpcat(t, strings.Fields(line)...)
		assert.Equal(t, exitUsage, p.status())
		assert.Contains(t, p.stderr.String(), why)
	}
}

// stillRunning gives p time to exit by mistake.
func stillRunning(t *testing.T, p *program) {
	t.Helper()
	select {
	case <-p.exited:
		t.Fatal("sdpcat has exited")
	case <-time.After(3 * lastKeys):
	}
}

func TestQuit(t *testing.T) {
	t.Run("a server that never closes", func(t *testing.T) {
		l := listenOn(t, "tcp")
		p := sdpcat(t, "-q", "0.1", l.address()).reading("question").start()
		hearToEnd(t, l.accept(), "question")
		assert.Zero(t, p.status())
	})
	t.Run("an answer comes first", func(t *testing.T) {
		for _, seconds := range []string{"3600", "-1"} {
			l := listenOn(t, "tcp")
			p := sdpcat(t, "-q", seconds, l.address()).reading("question").start()
			c := l.accept()
			hearToEnd(t, c, "question")
			stillRunning(t, p)
			say(t, c, "answer")
			c.Close()
			assert.Equal(t, "answer", p.output())
		}
	})
	t.Run("an input that never ends", func(t *testing.T) {
		server := sdpcat(t, "-lvq0", "127.0.0.1:0")
		server.keyboard()
		assert.Zero(t, sdpcat(t, server.listening()).reading("file").status())
		assert.Equal(t, "file", server.output())
	})
	t.Run("a slow sender is not cut short", func(t *testing.T) {
		for _, senderListens := range []bool{false, true} {
			server, client := sdpcat(t, "-lvq0", "127.0.0.1:0"), sdpcat(t, "-q0")
			sender, receiver := client, server
			if senderListens {
				sender, receiver, client.Args = server, client, append(client.Args, "-d")
			}
			keys := sender.keyboard()
			client.Args = append(client.Args, server.listening())
			client.start()
			await(t, &server.stderr, "connection from")
			stillRunning(t, sender)
			say(t, keys, "late")
			keys.Close()
			assert.Equal(t, "late", receiver.output())
			assert.Zero(t, sender.status())
		}
	})
}

func TestOnATerminal(t *testing.T) {
	for name, file := range map[string]string{"a transfer ends": "file", "an empty one ends": ""} {
		t.Run(name, func(t *testing.T) {
			server := sdpcat(t, "-lv", "127.0.0.1:0")
			server.Stdin, _ = terminal(t)
			copied := server.into()
			assert.Zero(t, sdpcat(t, server.listening()).reading(file).status())
			assert.Zero(t, server.status())
			assert.Equal(t, file, copied())
		})
	}
	t.Run("a background job is not stopped", func(t *testing.T) {
		server := sdpcat(t, "-lv", "127.0.0.1:0").inShell(`exec 9>&2 2>&0; set -m; "$0" "$@" 2>&9 & wait $!`)
		server.Stdin, _ = terminal(t)
		server.SysProcAttr.Setsid, server.SysProcAttr.Setctty = true, true
		copied := server.into()
		assert.Zero(t, sdpcat(t, server.listening()).reading("file").status())
		assert.Zero(t, server.status())
		assert.Equal(t, "file", copied())
	})
	t.Run("typing to a side that only receives", func(t *testing.T) {
		server := sdpcat(t, "-lvd", "127.0.0.1:0")
		client := sdpcat(t, server.listening())
		tty, keys, _ := terminalWithKeys(t)
		client.Stdin = tty
		client.start()
		await(t, &server.stderr, "connection from")
		stillRunning(t, client)
		say(t, keys, "typed\n\x04")
		assert.Equal(t, "typed\n", server.output())
	})
	t.Run("other devices are none", func(t *testing.T) {
		zero, err := os.Open("/dev/zero")
		require.NoError(t, err)
		defer zero.Close()
		assert.False(t, isTerminal(zero))
	})
}

func TestSenderLearnsOfAFullDisk(t *testing.T) {
	const room = 1_000_000
	testenv.Transports(t, func(t *testing.T, transport string) {
		for size, want := range map[int]int{room: 0, room + 1: exitFailure, room * 11 / 10: exitFailure} {
			// The sender is the test, which cannot be too slow to start.
			server := sdpcat(t, "-lv", anyPort(t, transport))
			copied := server.into()
			address := server.listening()
			require.NoError(t, unix.Prlimit(server.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: room, Max: room}, nil))
			sender := relay{input: sendable(t, size), quit: forever}
			_, sender.output.File = pipe(t)
			err := sender.run(dialOn(t, transport, address))
			assert.Equal(t, want, server.status(), size)
			assert.Equal(t, want != 0, err != nil, "the sender of %d bytes got %v", size, err)
			assert.Len(t, copied(), room)
		}
	})
}

func sendable(t *testing.T, size int) *input {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	require.NoError(t, f.Truncate(int64(size)))
	return newInput(f)
}

func TestReceiverIntoAFileStillHalfCloses(t *testing.T) {
	server := sdpcat(t, "-lv", "127.0.0.1:0")
	copied := server.into()
	c := dialOn(t, "tcp", server.listening())
	hearToEnd(t, c, "")
	say(t, c, "after the end")
	c.Close()
	assert.Zero(t, server.status())
	assert.Equal(t, "after the end", copied())
}

func TestOneSocketAsInputAndOutput(t *testing.T) {
	l := listenOn(t, "tcp")
	outside, inside := link(t, l.address(), l)
	socket, err := inside.(*net.TCPConn).File()
	require.NoError(t, err)
	defer socket.Close()
	p := sdpcat(t, l.address())
	p.Stdin, p.Stdout = socket, socket
	p.start()
	c := l.accept()
	say(t, c, "question")
	require.NoError(t, c.CloseWrite())
	hearToEnd(t, outside, "question")
	say(t, outside, "answer")
	require.NoError(t, outside.CloseWrite())
	hearToEnd(t, c, "answer")
	assert.Zero(t, p.status())
}

func TestSignalRemovesTheSocketFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	for range 2 {
		p := sdpcat(t, "-lkvU", path)
		p.listening()
		require.Zero(t, sdpcat(t, "-zU", path).status())
		require.NoError(t, p.Process.Signal(syscall.SIGTERM))
		p.status()
		assert.Equal(t, "signal: terminated", p.ProcessState.String())
		assert.NoFileExists(t, path)
	}
}
