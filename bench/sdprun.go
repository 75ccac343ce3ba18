package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/status"
)

// In this way the Go programs are built by sdpgo, and the others run under sdprun.
var preloaded = way{name: "sdprun", title: "sdprun", build: hooked.build}

// installed is the build of a process that is not written in Go.
const installed = "installed"

func sdprunRows() (rows []row) {
	add := func(name, title string, kind job.Kind, conns int, target float64, servers func(cell, string) []process, tool func(*stage) (int64, job.Figures, error)) {
		rows = append(rows, row{
			name: fmt.Sprintf("%s/conns=%d", name, conns), title: fmt.Sprintf("%s, %d at a time", title, conns),
			job: load(kind, conns, 64), program: servers, tool: tool, stretch: 4,
			lines: []line{{of: preloaded, against: plain, target: target}, {of: preloaded, against: unixSock}},
		})
	}
	add("GoRedis", "go-redis GETSET", job.Redis, 1, 3, redisServer, nil)
	add("GoRedis", "go-redis GETSET", job.Redis, 50, 1.8, redisServer, nil)
	add("RedisBenchmark", "redis-benchmark GET", job.Redis, 1, 3, redisServer, redisBenchmark)
	add("RedisBenchmark", "redis-benchmark GET", job.Redis, 50, 1.5, redisServer, redisBenchmark)
	rows[len(rows)-1].mayStay = true // a pool between two programs under sdprun is left to TCP
	add("Pgbench", "pgbench -S", job.Redis, 1, 2, postgres, pgbench)
	add("Pgbench", "pgbench -S", job.Redis, 16, 0.9, postgres, pgbench)
	rows[len(rows)-1].mayStay = true // each backend is too slow to load the engine
	add("Nginx", "nginx before a Go server", job.HTTP, 1, 0.9, nginx, nil)
	add("Nginx", "nginx before a Go server", job.HTTP, 50, 1.5, nginx, nil)
	paced := load(job.Redis, 1, 64)
	paced.Interval = time.Second / 2000
	return append(rows, row{
		name: "GoRedis/rate=2000", title: "go-redis, 2,000 a second", job: paced, program: redisServer, stretch: 8, mayStay: true,
		lines: []line{{title: "CPU for each", unit: "cpu-ns/op", of: preloaded, against: plain, target: 1 / 1.1}},
	})
}

// command returns the words that start an installed program in the cell's way.
func (c cell) command(words ...string) []string {
	if c.way.name == preloaded.name {
		return append([]string{pathOf(installed, "sdprun")}, words...)
	}
	return append([]string{"/usr/bin/env"}, words...)
}

// socketFile is the address of these programs on a Unix socket, as they take no abstract names.
func (c cell) socketFile(i int) string { return fmt.Sprint("/tmp/.s.PGSQL.", c.port+i) }

func (c cell) isUnix() bool { return c.way.network == unixSock.network }

func (c cell) server(words ...string) process {
	if c.isUnix() {
		_ = os.Remove(c.socketFile(0)) // a server that was killed has left these
		_ = os.Remove(c.socketFile(0) + ".lock")
	}
	return process{build: installed, program: "sdprun", address: c.address(0), args: c.command(words...)}
}

func redisServer(c cell, _ string) []process {
	where := []string{"--bind", *host, "--port", strconv.Itoa(c.port)}
	if c.isUnix() {
		where = []string{"--port", "0", "--unixsocket", c.address(0)}
	}
	return []process{c.server(append([]string{"redis-server", "--save", "", "--logfile", "/dev/null"}, where...)...)}
}

const nginxConfig = `daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
	access_log off; keepalive_requests 1000000000;
	upstream go { server %[2]s; keepalive 64; keepalive_requests 1000000000; }
	server { listen %[1]s; location / { proxy_pass http://go; proxy_http_version 1.1; proxy_set_header Connection ""; } }
}`

func nginx(c cell, dir string) []process {
	backend, scheme := c.worker(job.Server), ""
	backend.job.Addrs = []string{c.address(1)}
	if c.isUnix() {
		scheme = "unix:"
		_ = os.Remove(c.address(1)) // as in server
	}
	config := fmt.Sprintf(nginxConfig, scheme+c.address(0), scheme+c.address(1))
	proxy := c.server("nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	proxy.args = append([]string{"/bin/sh", "-ec", `echo "$1" >"$0/nginx.conf"; shift; exec "$@"`, dir, config}, proxy.args...)
	return []process{backend, proxy}
}

func postgresProgram(name string) string {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + name) // the pattern is well formed
	return append(found, name)[0]
}

// postgres refuses root, so it runs in a user namespace in which we are someone else.
func postgres(c cell, dir string) []process {
	p := c.server(postgresProgram("postgres"), "-D", dir, "-F", "-k", "/tmp", "-h", *host, "-p", strconv.Itoa(c.port))
	p.args = append([]string{"/usr/bin/unshare", "--map-user=1", "--map-group=1", "/bin/sh", "-ec", `"$0" -D "$1" -U bench -N --no-locale >&2; shift; exec "$@"`,
		postgresProgram("initdb"), dir}, p.args...)
	return []process{p}
}

func redisBenchmark(s *stage) (int64, job.Figures, error) {
	c := s.cell
	where := []string{"-h", *host, "-p", strconv.Itoa(c.port)}
	if c.isUnix() {
		where = []string{"-s", c.address(0)}
	}
	n := c.iterations(10 * time.Microsecond / time.Duration(min(c.job.Conns, 4)))
	return s.runTool(`"GET","([\d.]+)"`, append([]string{"redis-benchmark", "--csv", "-t", "get", "-c", strconv.Itoa(c.job.Conns), "-n", strconv.Itoa(n)}, where...)...)
}

func pgbench(s *stage) (int64, job.Figures, error) {
	c, server := s.cell, *host
	if c.isUnix() {
		server = "/tmp"
	}
	words := []string{postgresProgram("pgbench"), "-h", server, "-p", strconv.Itoa(c.port), "-U", "bench"}
	// The server listens a little before it is ready.
	for exec.CommandContext(s.ctx, words[0], append(words[1:], "-i", "postgres")...).Run() != nil {
		if s.ctx.Err() != nil {
			return 0, nil, s.ctx.Err()
		}
	}
	seconds := max(int(c.length().Seconds()), 2)
	return s.runTool(`tps = ([\d.]+)`, append(words, "-n", "-S", "-M", "prepared", "-c", strconv.Itoa(c.job.Conns), "-T", strconv.Itoa(seconds), "postgres")...)
}

// runTool runs a client that reports its own rate, which includes its time on TCP before the moves.
func (s *stage) runTool(pattern string, words ...string) (int64, job.Figures, error) {
	words = s.cell.command(words...)
	cmd, text := exec.CommandContext(s.ctx, words[0], words[1:]...), new(bytes.Buffer)
	cmd.Stdout, cmd.Stderr = text, text
	if err := cmd.Start(); err != nil {
		return 0, nil, err
	}
	ended, got := make(chan error), job.Figures{}
	if s.cell.way.ours() {
		got["fast-%"] = 0
	}
	go func() { ended <- cmd.Wait() }()
	for {
		select {
		case <-time.After(100 * time.Millisecond):
			listed, _ := status.Ask(s.ctx, status.Query{Process: strconv.Itoa(cmd.Process.Pid), OnlyStats: true}) // it may be ending
			if len(listed) > 0 && listed[0].Bytes.SHM > 0 {
				b := listed[0].Bytes
				got["fast-%"] = 100 * float64(b.SHM) / float64(b.SHM+b.TCP)
			}
		case err := <-ended:
			match := regexp.MustCompile(pattern).FindSubmatch(text.Bytes())
			if err != nil || match == nil {
				return 0, nil, fmt.Errorf("%s: %s", cmd.ProcessState, text)
			}
			rate, err := strconv.ParseFloat(string(match[1]), 64)
			got["ns/op"] = 1e9 / rate
			return 1, got, errors.Join(err, s.cell.checkPath(got))
		}
	}
}

func networkOf(address string) string {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return "unix"
	}
	return "tcp"
}
