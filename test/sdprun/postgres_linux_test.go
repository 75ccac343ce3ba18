package sdprun

import (
	"encoding/binary"
	"io"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// A session speaks just enough of PostgreSQL's protocol.
type session struct {
	client
	t   *testing.T
	key []byte // the backend's process ID, and the secret that cancels
}

func framed(body string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(4+len(body))), body...)
}

func openSession(t *testing.T, port string) *session {
	s := &session{client: dial(t, port), t: t}
	_, err := s.Write(framed("\x00\x03\x00\x00user\x00test\x00database\x00postgres\x00\x00"))
	require.NoError(t, err)
	require.Empty(t, s.answer())
	s.moveUp(t, s.ping)
	return s
}

func (s *session) ping() { require.Equal(s.t, "1", s.query("select 1")) }

func (s *session) send(query string) {
	_, err := s.Write(append([]byte("Q"), framed(query+"\x00")...))
	require.NoError(s.t, err)
}

// answer returns the first column of each row, or the error.
func (s *session) answer() (text string) {
	for {
		var header [5]byte
		_, err := io.ReadFull(s, header[:])
		require.NoError(s.t, err)
		body := make([]byte, binary.BigEndian.Uint32(header[1:])-4)
		_, err = io.ReadFull(s, body)
		require.NoError(s.t, err)
		switch header[0] {
		case 'D':
			text += string(body[6:][:binary.BigEndian.Uint32(body[2:])])
		case 'E':
			text += string(body)
		case 'K':
			s.key = body
		case 'Z':
			return text
		}
	}
}

func (s *session) query(q string) string {
	s.send(q)
	return s.answer()
}

func TestPostgreSQL(t *testing.T) {
	forceMoves(t)
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres")
	require.NotEmpty(t, found, "install postgresql")
	bin, data, port := filepath.Dir(found[0])+"/", filepath.Join(openFolder(t), "data"), newPort()
	asNobody := func(cmd *exec.Cmd) *exec.Cmd {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return cmd
	}
	output(t, asNobody(exec.Command(bin+"initdb", "-D", data, "-U", "test", "-A", "trust", "--no-sync", "--no-locale")))
	server := start(t, asNobody(shimmed(bin+"postgres", "-D", data, "-p", port, "-k", "", "-h", "127.0.0.1", "-F")))
	eventually(t, "it is ready", func() bool { return strings.Contains(server.String(), "ready to accept") })
	pgbench := func(args ...string) *exec.Cmd {
		return shimmed(append(append([]string{bin + "pgbench", "-h", "127.0.0.1", "-p", port, "-U", "test"}, args...), "postgres")...)
	}
	a, b := openSession(t, port), openSession(t, port)
	awaitState := func(condition string, count int) {
		eventually(t, condition, func() bool {
			return a.query("select pg_stat_clear_snapshot(); select count(*) from pg_stat_activity where "+condition) == strconv.Itoa(count)
		})
	}

	// Its own client keeps the books straight.
	output(t, pgbench("-i", "-q"))
	bank := start(t, pgbench("-n", "-c", "2", "-j", "2", "-T", "600"))
	awaitLinks(t, bank.Process.Pid, 500_000)
	require.NoError(t, bank.Process.Kill())
	awaitState("application_name = 'pgbench'", 0)
	require.Equal(t, "t", a.query("select (select sum(abalance) from pgbench_accounts) = sum(delta) and count(*) > 100 from pgbench_history"))

	// A lock wait ends with a signal between backends.
	b.moveUp(t, b.ping)
	require.Empty(t, a.query("begin; lock pgbench_tellers"))
	b.send("select count(*) from pgbench_tellers")
	awaitState("wait_event_type = 'Lock'", 1)
	require.Empty(t, a.query("commit"))
	require.Equal(t, "10", b.answer())

	b.moveUp(t, b.ping)
	b.send("select pg_sleep(600)")
	awaitState("wait_event = 'PgSleep'", 1)
	_, err := dial(t, port).Write(framed("\x04\xd2\x16\x2e" + string(b.key)))
	require.NoError(t, err)
	require.Contains(t, b.answer(), "canceling statement due to user request")

	b.moveUp(t, b.ping)
	b.query("set parallel_setup_cost = 0; set parallel_tuple_cost = 0; set min_parallel_table_scan_size = 0")
	require.Contains(t, b.query("explain analyze select sum(aid + bid) from pgbench_accounts"), "Workers Launched: 2")
	require.Equal(t, "5000150000", b.query("select sum(aid + bid) from pgbench_accounts"))
	require.True(t, strings.Repeat("abc", 3_000_000) == b.query("select repeat('abc', 3000000)"))

	b.moveUp(t, b.ping)
	require.Zero(t, onLinks(t, server.Process.Pid), "the postmaster has loaded the engine")
	require.NoError(t, syscall.Kill(int(binary.BigEndian.Uint32(b.key)), syscall.SIGKILL))
	_, err = b.ReadByte()
	require.ErrorIs(t, err, io.EOF)
	eventually(t, "it has recovered", func() bool { return strings.Count(server.String(), "ready to accept") == 2 })
	require.Equal(t, "100000", openSession(t, port).query("select count(*) from pgbench_accounts"))
}
