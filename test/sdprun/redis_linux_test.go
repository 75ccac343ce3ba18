package sdprun

import (
	"crypto/rand"
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
)

func startRedis(t *testing.T, more ...string) (*process, string) {
	port := newPort()
	p := start(t, shimmed(append([]string{"redis-server", "--port", port, "--dir", t.TempDir(), "--save", "",
		"--enable-debug-command", "yes", "--repl-diskless-sync-delay", "0"}, more...)...))
	awaitSign(t, port)
	return p, port
}

type redis struct {
	client
	t *testing.T
}

func dialRedis(t *testing.T, port string) redis {
	r := redis{dial(t, port), t}
	r.moveUp(t, r.ping)
	return r
}

func (r redis) ping() { require.Equal(r.t, "PONG", r.do("ping")) }

func (r redis) send(words ...string) {
	request := fmt.Sprintf("*%d\r\n", len(words))
	for _, w := range words {
		request += fmt.Sprintf("$%d\r\n%s\r\n", len(w), w)
	}
	_, err := io.WriteString(r, request)
	require.NoError(r.t, err)
}

func (r redis) do(words ...string) string {
	r.send(words...)
	line, err := r.ReadString('\n')
	require.NoError(r.t, err)
	text := strings.TrimSpace(line[1:])
	n, _ := strconv.Atoi(text)
	if line[0] != '$' || n < 0 {
		return text
	}
	value := make([]byte, n+2)
	_, err = io.ReadFull(r, value)
	require.NoError(r.t, err)
	return string(value[:n])
}

func TestRedisSavesAndReplicates(t *testing.T) {
	forceMoves(t)
	server, port := startRedis(t)
	r := dialRedis(t, port)
	large := strings.Repeat(rand.Text(), 200_000)
	require.Equal(t, "OK", r.do("set", "large", large))
	require.True(t, large == r.do("get", "large"))

	require.Contains(t, r.do("bgsave"), "started")
	eventually(t, "the save has ended", func() bool { return strings.Contains(r.do("info", "persistence"), "rdb_bgsave_in_progress:0") })
	require.Contains(t, r.do("info", "persistence"), "rdb_last_bgsave_status:ok")
	r.moveUp(t, r.ping)

	replica, replicaPort := startRedis(t, "--replicaof", "127.0.0.1", port)
	eventually(t, "the replica follows", func() bool { return strings.Contains(r.do("info", "replication"), "state=online") })
	count := 0
	eventually(t, "the replica's stream has moved", func() bool {
		for range 200 {
			count++
			require.Equal(t, strconv.Itoa(count), r.do("incr", "count"))
		}
		return onLinks(t, replica.Process.Pid) > 0
	})
	before := onLinks(t, server.Process.Pid)
	output(t, shimmed("redis-benchmark", "-p", port, "-q", "-c", "1", "-n", "20000", "incr", "own"))
	output(t, with(shimmed("redis-benchmark", "-p", port, "-q", "-c", "20", "--threads", "2", "-n", "20000", "incr", "own"), "SDPNET_TEST_MOVE="))
	require.Greater(t, onLinks(t, server.Process.Pid), before+100_000)
	require.Equal(t, "40000", r.do("get", "own"))
	copied := dialRedis(t, replicaPort)
	eventually(t, "the replica is the same", func() bool { return copied.do("debug", "digest") == r.do("debug", "digest") })
}

func TestRedisObeysAnOperator(t *testing.T) {
	server, port := startRedis(t)
	r := dialRedis(t, port)
	ask := func(o *status.Order) (p []status.Process) {
		eventually(t, "it is listed", func() bool {
			p, _ = status.Ask(t.Context(), status.Query{Process: "redis-server", Order: o})
			return len(p) == 1
		})
		return p
	}
	listed := ask(nil)[0]
	require.Equal(t, server.Process.Pid, listed.PID)
	require.Equal(t, r.LocalAddr().String(), listed.Conns[0].Remote)

	require.Equal(t, 1, ask(&status.Order{Down: true})[0].Outcome.Streams)
	r.ping()
	before := onLinks(t, server.Process.Pid)
	for range 200 {
		r.ping()
	}
	require.Equal(t, before, onLinks(t, server.Process.Pid))
	ask(&status.Order{})
	r.moveUp(t, r.ping)
}

func TestRedisAndAKill(t *testing.T) {
	forceMoves(t)
	server, port := startRedis(t)
	r := dialRedis(t, port)
	load := func() *process {
		p := start(t, shimmed("redis-benchmark", "-p", port, "-q", "-c", "1", "-l", "-t", "set"))
		awaitLinks(t, p.Process.Pid, 10_000)
		return p
	}
	require.NoError(t, load().Process.Kill())
	eventually(t, "the server has dropped them", func() bool { return strings.Contains(r.do("info", "clients"), "connected_clients:1\r") })

	survivor := load()
	r.moveUp(t, r.ping)
	require.NoError(t, server.Process.Kill())
	require.EqualError(t, survivor.wait(), "exit status 1")
	_, err := r.ReadByte()
	require.ErrorIs(t, err, io.EOF)
}

func TestRedisReportsItsCrash(t *testing.T) {
	// Its memory test overwrites its own rseq area, which now and then kills it without sdprun too.
	t.Setenv("GLIBC_TUNABLES", "glibc.pthread.rseq=0")
	server, port := startRedis(t)
	dialRedis(t, port).send("debug", "segfault")
	var exit *exec.ExitError
	require.ErrorAs(t, server.wait(), &exit)
	require.Equal(t, syscall.SIGSEGV, exit.Sys().(syscall.WaitStatus).Signal())
	for _, part := range []string{"debugCommand", "Fast memory test PASSED", "REDIS BUG REPORT END"} {
		require.Contains(t, server.String(), part)
	}
}
