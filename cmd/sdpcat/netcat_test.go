//go:build linux

package main

import (
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestTransferKeepsChecksums(t *testing.T) {
	transfer := func(t *testing.T, transport, allowed string) (log string) {
		size := testenv.Scale[int64](32<<20, 4<<20)
		if transport == "shm" && testenv.Long() {
			size = 1 << 30
		}
		server := sdpcat(t, "-lv", anyPort(t, transport))
		client := sdpcat(t, "-v").with("SDPNET_TRANSPORTS=" + allowed)
		sentUp, gotUp, sentDown, gotDown := sha256.New(), sha256.New(), sha256.New(), sha256.New()
		up := &io.LimitedReader{R: rand.NewChaCha8([32]byte{1}), N: size}
		down := &io.LimitedReader{R: rand.NewChaCha8([32]byte{2}), N: size / 16}
		client.Stdin, server.Stdout = io.TeeReader(up, sentUp), gotUp
		server.Stdin, client.Stdout = io.TeeReader(down, sentDown), gotDown
		client.Args = append(client.Args, server.listening())

		require.Zero(t, client.status())
		require.Zero(t, server.status())
		assert.Zero(t, up.N+down.N, "bytes left unsent")
		assert.Equal(t, sentUp.Sum(nil), gotUp.Sum(nil))
		assert.Equal(t, sentDown.Sum(nil), gotDown.Sum(nil))
		assert.Contains(t, client.stderr.String(), " over "+transport+"\n")
		assert.Contains(t, server.stderr.String(), " over "+transport+"\n")
		assert.NotContains(t, client.stderr.String(), "\r", "progress in a pipe")
		return server.stderr.String()
	}
	testenv.Transports(t, func(t *testing.T, transport string) {
		assert.NotContains(t, transfer(t, transport, transport), "starts on tcp")
	})
	t.Run("moving", func(t *testing.T) {
		assert.Regexp(t, `and [\d.]+ [MG]B took shm\n`, transfer(t, "shm", "shm,tcp"))
	})
}

func TestVerboseSaysWhichPathTheBytesTook(t *testing.T) {
	for _, transport := range []string{"shm", "rdma"} {
		t.Run(transport, func(t *testing.T) {
			only := "SDPNET_TRANSPORTS=tcp," + transport
			server := sdpcat(t, "-lkv", anyPort(t, transport)).with(only)
			server.keyboard() // a server that half-closes at once may keep an idle client off RDMA
			server.Stdout = nil
			address := server.listening()
			short := sdpcat(t, "-v", address).with(only).reading("hello")
			require.Zero(t, short.status())
			assert.Regexp(t, "(?s) over "+transport+"\n.*starts on tcp.*5 B took tcp, and 0 B took "+transport+"\n$", short.stderr.String())

			long := sdpcat(t, "-v", address).with(only)
			keys := long.keyboard()
			long.start()
			connOf(t, long, func(c status.Conn) bool {
				say(t, keys, strings.Repeat("x", 600_000))
				return c.Sending.String() == transport
			})
			keys.Close()
			require.Zero(t, long.status())
			assert.Regexp(t, "moved to "+transport+": .*\n.* took tcp, and [1-9].* took "+transport+"\n$", long.stderr.String())
		})
	}
}

func TestNetcatHalfCloses(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		l := listenOn(t, transport)
		t.Run("input ends first", func(t *testing.T) {
			p := sdpcat(t, l.address(), "-net", transport).reading("question").start()
			c := l.accept()
			hearToEnd(t, c, "question")
			say(t, c, "answer")
			c.Close()
			assert.Equal(t, "answer", p.output())
			assert.Empty(t, p.stderr.String())
		})
		t.Run("peer ends first", func(t *testing.T) {
			p := sdpcat(t, l.address(), "-net", transport)
			keys := p.keyboard()
			screen, out := pipe(t)
			p.Stdout = out
			p.start()
			out.Close()
			c := l.accept()
			say(t, c, "question")
			require.NoError(t, c.CloseWrite())
			require.NoError(t, screen.SetDeadline(time.Now().Add(testenv.Patience())))
			hearToEnd(t, screen, "question")
			say(t, keys, "answer")
			keys.Close()
			hearToEnd(t, c, "answer")
			assert.Zero(t, p.status())
		})
	})
}

func TestNetcatFailures(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		l := listenOn(t, transport)
		t.Run("reset", func(t *testing.T) {
			p := sdpcat(t, "-net", transport, l.address())
			p.keyboard()
			p.start()
			c := l.accept()
			say(t, c, "hello")
			await(t, &p.stdout, "hello")
			reset(c)
			assert.Equal(t, exitFailure, p.status())
			assert.Contains(t, p.stderr.String(), "connection reset by peer")
		})
		t.Run("peer leaves early", func(t *testing.T) {
			p := sdpcat(t, "-net", transport, l.address())
			p.Stdin = rand.NewChaCha8([32]byte{})
			p.start()
			l.accept().Close()
			assert.Equal(t, exitFailure, p.status())
		})
		t.Run("input fails", func(t *testing.T) {
			dir, err := os.Open("/")
			require.NoError(t, err)
			defer dir.Close()
			p := sdpcat(t, "-lv", "-net", transport, anyPort(t, transport))
			p.Stdin = dir
			c, err := route{Name: transport, Address: p.listening()}.dial(t.Context())
			if err == nil { // the reset may overtake the dial
				hearReset(t, adopt(t, c, nil))
			}
			assert.Equal(t, exitFailure, p.status())
			assert.Contains(t, p.stderr.String(), "is a directory")
		})
		t.Run("output fails", func(t *testing.T) {
			p := sdpcat(t, "-net", transport, l.address())
			p.keyboard()
			gone, out := pipe(t)
			gone.Close()
			p.Stdout = out
			p.start()
			c := l.accept()
			say(t, c, "hello")
			hearReset(t, c)
			assert.Equal(t, exitFailure, p.status())
		})
		t.Run("idle", func(t *testing.T) {
			p := sdpcat(t, "-lvw", "0.2", "-net", transport, anyPort(t, transport))
			dialOn(t, transport, p.listening())
			assert.Equal(t, exitFailure, p.status())
			assert.Contains(t, p.stderr.String(), "nothing moved for 200ms")
		})
	})
}

func TestKeepListening(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, transport string) {
		p := sdpcat(t, "-lkv", "-net", transport, anyPort(t, transport))
		keys := p.keyboard()
		address := p.listening()

		first := dialOn(t, transport, address)
		say(t, keys, "to one")
		hear(t, first, "to one")
		reset(first)
		await(t, &p.stderr, "reset by peer")

		for _, name := range []string{"two", "three"} {
			c := dialOn(t, transport, address)
			say(t, keys, "to "+name)
			hear(t, c, "to "+name)
			say(t, c, name+".")
			require.NoError(t, c.CloseWrite())
			hearToEnd(t, c, "")
		}
		await(t, &p.stdout, `^two\.three\.$`)
	})
}

func TestProbe(t *testing.T) {
	l := listenOn(t, "tcp")
	p := sdpcat(t, "-zv", l.address()).reading("unsent")
	assert.Empty(t, p.output())
	assert.Regexp(t, `over tcp\nsdpcat: passed over .*shm`, p.stderr.String())
	hearToEnd(t, l.accept(), "")

	p = sdpcat(t, "-z", closedPort(t))
	assert.Equal(t, exitFailure, p.status())
	assert.Contains(t, p.stderr.String(), "connection refused")

	assert.Equal(t, exitFailure, sdpcat(t, "-z", "-net", "shm", l.address()).status(), "insisting, toward a plain server")
}

func TestDetachedInputIsNotRead(t *testing.T) {
	p := sdpcat(t, "-lvd", "127.0.0.1", "-p", "0").reading("unsent")
	c := dialOn(t, "tcp", p.listening())
	hearToEnd(t, c, "")
	c.Close()
	assert.Zero(t, p.status())
}

func TestUnixSocketUpgrades(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	server := sdpcat(t, "-lkv", "-net", "unix", path)
	server.listening()
	client := sdpcat(t, "-v", "-net", "unix", path).reading("fast ")
	require.Zero(t, client.status())
	assert.Contains(t, client.stderr.String(), "over shm")

	plain, err := net.Dial("unix", path)
	require.NoError(t, err)
	say(t, plain, "plain")
	plain.Close()
	await(t, &server.stdout, "^fast plain$")
}

func TestTransferShowsProgressOnATerminal(t *testing.T) {
	l := listenOn(t, "shm")
	tty, screen := terminal(t)
	shown, silent := sdpcat(t, l.address()), sdpcat(t, l.address())
	shown.Stderr, shown.Stdout, silent.Stdout = tty, nil, nil
	silent.start()
	a := l.accept()
	shown.start()
	b := l.accept()
	chunk := strings.Repeat("x", 1<<20)
	for end := time.Now().Add(testenv.Patience()); strings.Count(screen.String(), "B/s") < 2; time.Sleep(50 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "no progress in %q", screen)
		say(t, a, chunk)
		say(t, b, chunk)
	}
	a.Close()
	b.Close()
	require.Zero(t, shown.status())
	require.Zero(t, silent.status())
	await(t, screen, `^sent 0 B, received [\d.]+ MB, .*\r +\r$`)
	assert.Empty(t, silent.stderr.String())
}

func TestBadUsage(t *testing.T) {
	for _, line := range []string{
		"", "localhost", "-l", "-x localhost 1", "-lx 1", "-k localhost 1", "-lz 1",
		"localhost 1 -w", "-w soon localhost 1", "-w -1 localhost 1", "-w NaN localhost 1", "-net udp localhost 1", "-net unix a b",
		"-46 localhost 1", "-4 -net shm localhost 1", "-U -p 1 a", "-n localhost 1", "-n 127.0.0.1 http", "-q soon localhost 1",
		"localhost 1-2", "-z localhost 2-1", "-z localhost 1-65536", "-z localhost 0-1", "proxy -max-conns 0 1 localhost:2",
		"proxy 1", "proxy 1 2", "bench -l", "bench localhost", "bench -time 0", "bench -P 0", "bench -P 33 localhost 1",
		"bench -size 2M", "bench -net udp", "bench -net unix localhost 1", "bench -c localhost", "doctor localhost", "ls all", "ls -p 65536", "ls -net udp", "stats all", "devices all",
	} {
		p := sdpcat(t, strings.Fields(line)...)
		assert.Equal(t, exitUsage, p.status(), line)
		assert.Contains(t, p.stderr.String(), " -h' for help", line)
		assert.Empty(t, p.stdout.String(), line)
	}
}

func TestHelpAndVersion(t *testing.T) {
	top := sdpcat(t, "-h").output()
	assert.Regexp(t, `(?s)Examples:.*-net NETWORK`, top)
	for name := range subcommands {
		assert.Contains(t, top, "sdpcat "+name)
		assert.Regexp(t, `(?s)^Usage:.*sdpcat `+name+`.*Example.*Flags:`, sdpcat(t, name, "--help").output())
	}
	assert.Regexp(t, `^sdpcat \S+ go.* linux/\w+\n$`, sdpcat(t, "-version").output())
}
