//go:build linux

package main

import (
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func decode[T any](t *testing.T, text string) (v T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &v), text)
	return v
}

// measured checks a benchmark's JSON, and returns the transports with figures.
func measured(t *testing.T, p *program) (transports []string) {
	t.Helper()
	report := decode[benchReport](t, p.output())
	assert.Empty(t, p.stderr.String(), "progress in a pipe")
	for _, r := range report.Results {
		transports = append(transports, r.Transport)
		for _, c := range report.columns() {
			assert.Positive(t, c.of(&r).Value, "%s: %s", r.Transport, c.title)
			assert.Positive(t, c.of(&r).AgainstTCP, "%s: %s", r.Transport, c.title)
		}
		assert.GreaterOrEqual(t, r.P99.Value, r.Median.Value)
	}
	for _, s := range report.Skipped {
		assert.NotEmpty(t, s.Reason, s.Transport)
	}
	return transports
}

func TestLocalBench(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		testenv.Host(t, transport)
		assert.Subset(t, measured(t, sdpcat(t, "bench", "-time", "0.3", "-json")), []string{transport, "unix", "tcp"})
	})
}

func TestBenchWithoutRoot(t *testing.T) {
	p := sdpcat(t, "bench", "-time", "0.3", "-json").as(testenv.Nobody)
	// It starts itself again, so it needs a path that the user can reach.
	dir, err := os.MkdirTemp("", "sdpcat")
	require.NoError(t, err)
	defer func() { assert.NoError(t, os.RemoveAll(dir)) }()
	require.NoError(t, os.Chmod(dir, 0o755))
	self, err := os.ReadFile(p.Path)
	require.NoError(t, err)
	p.Path = filepath.Join(dir, "sdpcat")
	require.NoError(t, os.WriteFile(p.Path, self, 0o755))
	assert.Subset(t, measured(t, p), []string{"shm", "unix", "tcp"})
}

func TestBenchTableAndProgress(t *testing.T) {
	tty, screen := terminal(t)
	p := sdpcat(t, "bench", "-time", "0.3").with("SDPNET_TRANSPORTS=shm,tcp")
	p.Stderr = tty
	table := p.output()
	assert.Regexp(t, `(?m)^shm( +[\d.]+ ?\S+ \([\d.]+x\)){4}$`, table)
	assert.Regexp(t, `(?m)^tcp( +[\d.]+ ?\S+){4}$`, table)
	assert.Regexp(t, `(?m)^ +dials +CPU: round trip +64 B write +64 KiB write +dial$`, table)
	assert.Contains(t, table, "rdma was not measured: ")
	await(t, screen, `\d+%  64 KiB writes over shm.*\r +\r$`)
}

func TestBenchAgainstAServer(t *testing.T) {
	testenv.FastTransports(t, func(t *testing.T, transport string) {
		address := sdpcat(t, "bench", "-l", anyPort(t, transport)).listening()
		assert.Subset(t, measured(t, sdpcat(t, "bench", address, "-time", "0.3", "-json")), []string{transport, "tcp"})
	})
}

func TestBenchMeasuresOneTransport(t *testing.T) {
	report := decode[benchReport](t, sdpcat(t, "bench", "-Jt0.2", "-net", "shm").output())
	require.Len(t, report.Results, 1)
	assert.Equal(t, "shm", report.Results[0].Transport)
	assert.Positive(t, report.Results[0].Dials.Value)
	assert.Empty(t, report.Skipped)
}

func TestBenchTakesIperfsLetters(t *testing.T) {
	_, port, err := net.SplitHostPort(sdpcat(t, "bench", "-s", "-p", "0", "127.0.0.1").listening())
	require.NoError(t, err)
	assert.Subset(t, measured(t, sdpcat(t, "bench", "-c", "127.0.0.1", "-p", port, "-t", "0.3", "-J", "-R", "-P", "2")), []string{"shm", "tcp"})
}

// The test's server sees which workloads the flags ask for.
func TestBenchFlagsShapeTheLoad(t *testing.T) {
	l := &recordingListener{Listener: listenOn(t, "tcp"), requests: map[string]int{}}
	go new(bench.Server).Serve(l)
	table := sdpcat(t, "bench", l.Addr().String(), "-net", "tcp", "-t", "0.2", "-R", "-P", "3", "-size", "2K").output()
	assert.Contains(t, table, "2 KiB round trip")
	l.mu.Lock()
	defer l.mu.Unlock()
	assert.Equal(t, 3*benchRounds, l.requests["SDPBEN1\x03\x00\x00\x08\x00"], "downloads of 2 KiB")
	assert.Greater(t, l.requests["SDPBEN1\x01\x00\x00\x08\x00"], 3*benchRounds, "echoes of 2 KiB")
	assert.Len(t, l.requests, 3, "those, and the first try")
}

// A recordingListener counts what the first Reads of its connections return.
type recordingListener struct {
	net.Listener
	mu       sync.Mutex
	requests map[string]int
}

func (l *recordingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return &recordedConn{Conn: c, listener: l}, err
}

type recordedConn struct {
	net.Conn
	listener *recordingListener
	first    sync.Once
}

func (c *recordedConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.first.Do(func() {
		c.listener.mu.Lock()
		defer c.listener.mu.Unlock()
		c.listener.requests[string(b[:n])]++
	})
	return n, err
}

func TestBenchWithNoServer(t *testing.T) {
	p := sdpcat(t, "bench", closedPort(t))
	assert.Equal(t, exitFailure, p.status())
	assert.Contains(t, p.stderr.String(), "connection refused")
}

func TestBenchServerHasLimits(t *testing.T) {
	r := route{Name: "tcp", Address: sdpcat(t, "bench", "-l", "127.0.0.1:0").listening()}
	c := dialOn(t, "tcp", r.Address)
	say(t, c, "SDPBEN1\x01\x7f\xff\xff\xff")
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF, "a request for 2 GiB")

	for range benchMaxConns {
		_, err := bench.DialEcho(t.Context(), r.dial, 1)
		require.NoError(t, err)
	}
	_, err = bench.DialEcho(t.Context(), r.dial, 1)
	assert.Error(t, err, "one connection too many")
}
