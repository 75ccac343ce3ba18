//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// link makes a connection to l by way of address, and sees it carry a byte.
func link(t *testing.T, address string, l peer) (client, server sdpnet.Conn) {
	t.Helper()
	client, server = dialOn(t, "tcp", address), l.accept()
	say(t, server, ".")
	hear(t, client, ".")
	return client, server
}

// TestTwoProxies puts two proxies between a plain client and a plain server.
func TestTwoProxies(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		l := listenOn(t, "tcp")
		far := sdpcat(t, "proxy", "-v", "-listen-net", transport, anyPort(t, transport), l.address())
		near := sdpcat(t, "proxy", "-v", "127.0.0.1:0", far.listening()).with("SDPNET_TRANSPORTS=tcp," + transport)
		address := near.listening()

		eachWay := func(name string, f func(t *testing.T, a, b sdpnet.Conn)) {
			t.Run(name, func(t *testing.T) {
				client, server := link(t, address, l)
				f(t, client, server)
				client, server = link(t, address, l)
				f(t, server, client)
			})
		}
		eachWay("half-close", func(t *testing.T, a, b sdpnet.Conn) {
			say(t, a, "question")
			require.NoError(t, a.CloseWrite())
			hearToEnd(t, b, "question")
			answer := make([]byte, testenv.Scale(8<<20, 1<<20))
			_, _ = rand.NewChaCha8([32]byte{}).Read(answer)
			go func() {
				_, _ = b.Write(answer)
				b.Close()
			}()
			got, err := io.ReadAll(a)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(answer, got), "got %d bytes of %d, or wrong ones", len(got), len(answer))
		})
		eachWay("reset", func(t *testing.T, a, b sdpnet.Conn) {
			reset(a)
			hearReset(t, b)
		})
		eachWay("reset after half-close", func(t *testing.T, a, b sdpnet.Conn) {
			require.NoError(t, b.CloseWrite())
			hearToEnd(t, a, "")
			reset(a)
			hearReset(t, b)
		})
		eachWay("reset of a blocked writer", func(t *testing.T, a, b sdpnet.Conn) {
			failed := make(chan error, 1)
			go func() {
				_, err := io.Copy(b, rand.NewChaCha8([32]byte{}))
				failed <- err
			}()
			_, err := io.CopyN(io.Discard, a, 1)
			require.NoError(t, err)
			reset(a)
			assert.ErrorIs(t, <-failed, syscall.ECONNRESET, "EPIPE would mean that a clean end came first")
		})
		assert.Regexp(t, `over tcp to \S+ over `+transport+`\n`, near.stderr.String())
	})
}

// swallowedReset behaves as a TCP connection does when its Write is told of a
// reset before its Read.
type swallowedReset struct {
	stream
	hit chan struct{}
}

func (s swallowedReset) Write([]byte) (int, error) {
	close(s.hit)
	return 0, syscall.ECONNRESET
}

func (s swallowedReset) Read([]byte) (int, error) {
	<-s.hit
	return 0, io.EOF
}

func TestJoinPassesOnAResetThatWriteTook(t *testing.T) {
	l := listenOn(t, "tcp")
	client, front := link(t, l.address(), l)
	back, _ := link(t, l.address(), l)
	say(t, client, "x")
	assert.ErrorIs(t, join(t.Context(), front, swallowedReset{back, make(chan struct{})}), syscall.ECONNRESET)
	hearReset(t, client)
}

func TestProxyResetsWhenTheTargetRefuses(t *testing.T) {
	p := sdpcat(t, "proxy", "127.0.0.1:0", closedPort(t), "-v")
	address := p.listening()
	for range 2 {
		c, err := net.Dial("tcp", address)
		if errors.Is(err, syscall.ECONNRESET) {
			continue // the reset overtook the dial
		}
		hearReset(t, adopt(t, c, err))
	}
	await(t, &p.stderr, "connection refused")
}

func TestProxyDrains(t *testing.T) {
	l := listenOn(t, "tcp")
	draining := func(t *testing.T, limit string) (p *program, client, server sdpnet.Conn) {
		p = sdpcat(t, "proxy", "-v", "-drain", limit, "127.0.0.1:0", l.address())
		address := p.listening()
		client, server = link(t, address, l)
		require.NoError(t, p.Process.Signal(syscall.SIGTERM))
		await(t, &p.stderr, "draining; connections still open: 1")
		_, err := sdpnet.Dial("tcp", address)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		return p, client, server
	}
	t.Run("to the end", func(t *testing.T) {
		p, client, server := draining(t, "0")
		say(t, client, "question")
		require.NoError(t, client.CloseWrite())
		hearToEnd(t, server, "question")
		say(t, server, "answer")
		server.Close()
		assert.Zero(t, p.status())
		hearToEnd(t, client, "answer")
	})
	t.Run("until a second signal", func(t *testing.T) {
		p, client, server := draining(t, "0")
		require.NoError(t, p.Process.Signal(syscall.SIGINT))
		hearReset(t, client)
		hearReset(t, server)
		assert.Equal(t, exitFailure, p.status())
	})
	t.Run("until its limit", func(t *testing.T) {
		p, client, server := draining(t, "0.1")
		hearReset(t, client)
		hearReset(t, server)
		assert.Equal(t, exitFailure, p.status())
	})
	t.Run("nothing", func(t *testing.T) {
		p := sdpcat(t, "proxy", "-v", "127.0.0.1:0", l.address())
		p.listening()
		require.NoError(t, p.Process.Signal(syscall.SIGTERM))
		assert.Zero(t, p.status())
	})
}

func TestProxyTakesSocketsFromSystemd(t *testing.T) {
	l := listenOn(t, "tcp")
	activated := func(sockets ...interface{ File() (*os.File, error) }) *program {
		p := sdpcat(t, "proxy", "-v", l.address()).inShell(`LISTEN_PID=$$ exec "$0" "$@"`).with(fmt.Sprint("LISTEN_FDS=", len(sockets)))
		for _, s := range sockets {
			f, err := s.File()
			require.NoError(t, err)
			t.Cleanup(func() { f.Close() })
			p.ExtraFiles = append(p.ExtraFiles, f)
		}
		return p
	}
	first, second := listenOn(t, "tcp"), listenOn(t, "tcp")
	early := dialOn(t, "tcp", first.address())
	p := activated(first.Listener.(*net.TCPListener), second.Listener.(*net.TCPListener)).start()
	say(t, early, "early")
	hear(t, l.accept(), "early")

	await(t, &p.stderr, "listening on "+second.address())
	say(t, dialOn(t, "shm", second.address()), "fast")
	hear(t, l.accept(), "fast")

	p = activated(early.(*net.TCPConn))
	assert.Equal(t, exitFailure, p.status())
	assert.Contains(t, p.stderr.String(), "Accept=no")
	assert.Equal(t, exitUsage, sdpcat(t, "proxy", l.address()).with("LISTEN_FDS=1", "LISTEN_PID=1").status(), "sockets meant for another process")
}

func TestProxyLimitsConnections(t *testing.T) {
	l := listenOn(t, "tcp")
	address := sdpcat(t, "proxy", "-v", "-max-conns", "2", "127.0.0.1:0", l.address()).listening()
	client, server := link(t, address, l)
	link(t, address, l)
	say(t, dialOn(t, "tcp", address), "third")
	require.NoError(t, l.Listener.(sdpnet.Listener).SetDeadline(time.Now().Add(200*time.Millisecond)))
	_, err := l.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "a third connection was forwarded")

	client.Close()
	server.Close()
	hear(t, l.accept(), "third")
}

func TestProxiesCarryRedis(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		listen, dir := anyPort(t, transport), t.TempDir()
		socket := filepath.Join(dir, "s")
		redis := exec.Command(testenv.Program(t, "redis-server"), "--port", "0", "--unixsocket", socket, "--save", "", "--dir", dir)
		require.NoError(t, redis.Start())
		defer func() {
			_ = redis.Process.Kill()
			_ = redis.Wait()
		}()
		run := func(name string, args ...string) (string, error) {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience())
			defer cancel()
			out, err := exec.CommandContext(ctx, testenv.Program(t, name), args...).CombinedOutput()
			return string(out), err
		}
		testenv.Eventually(t, func() error {
			_, err := run("redis-cli", "-s", socket, "ping")
			return err
		})

		far := sdpcat(t, "proxy", "-v", "-net", "unix", listen, socket)
		near := sdpcat(t, "proxy", "-v", "-net", transport, "127.0.0.1:0", far.listening())
		host, port, err := net.SplitHostPort(near.listening())
		require.NoError(t, err)
		out, err := run("redis-benchmark", "-h", host, "-p", port, "-q", "-c", "5", "-n", "500", "-t", "incr")
		require.NoError(t, err, out)
		out, err = run("redis-cli", "-h", host, "-p", port, "get", "counter:__rand_int__")
		require.NoError(t, err, out)
		assert.Equal(t, "500\n", out)
		await(t, &far.stderr, " over "+transport+" to ")
	})
}
