//go:build linux

package main

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestMain(m *testing.M) {
	bench.RunIfPeer(job.do)
	testenv.AwaitFastPaths()
	os.Exit(m.Run())
}

// briefly runs the command with the least time, and returns what it saved.
func briefly(t *testing.T, args ...string) (results, string, error) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	path := filepath.Join(t.TempDir(), "results.json")
	var out bytes.Buffer
	err := run(t.Context(), append([]string{"-rounds=1", "-time=10ms", "-json", path}, args...), &out, &out)
	res, loadErr := loadResults(path)
	require.NoError(t, loadErr, "%v\n%s", err, &out)
	return res, out.String(), err
}

func TestEveryRowIsMeasured(t *testing.T) {
	for _, r := range allRows() {
		t.Run(r.name, func(t *testing.T) {
			t.Setenv("GORACE", "atexit_sleep_ms=0")
			r.workload.Conns = min(r.workload.Conns, 8)
			p := plan{only: contenders, rounds: 1, time: 10 * time.Millisecond}
			if r.workload.Kind == processes {
				p.time = 100 * time.Millisecond // its window does not stretch on a busy machine
			}
			got := p.run(t.Context(), r)
			require.False(t, results{Rows: []rowResult{got}}.failed(), got.Gaps)
			assert.Len(t, got.Distances, len(r.contenders)-len(got.Gaps))
			for _, l := range got.Lines {
				assert.Len(t, l.Rounds, len(r.contenders)-len(got.Gaps))
				for c, rounds := range l.Rounds {
					require.Len(t, rounds, 1)
					assert.Positive(t, rounds[0], "%s: %s", l.Title, c)
				}
			}
			if len(got.Gaps) > 0 {
				t.Skip(got.Gaps)
			}
		})
	}
}

func TestFallbackIsNotTakenForSharedMemory(t *testing.T) {
	t.Setenv("SDPNET_TRANSPORTS", "tcp")
	res, out, err := briefly(t, "-run", "^pingpong-1$", "-only", "shm,tcp")
	require.Error(t, err)
	assert.Contains(t, out, "shm FAILED: client: the connection did not use shared memory")
	assert.Regexp(t, "With .*SDPNET_TRANSPORTS=tcp", out)
	assert.NotContains(t, res.Rows[0].Lines[0].Rounds, shm)
	assert.Contains(t, res.Rows[0].Lines[0].Rounds, tcp)
}

func TestMissingUCXIsReported(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, out, err := briefly(t, "-run", "^pingpong-1$", "-only", "ucx")
	require.NoError(t, err)
	assert.Contains(t, out, "ucx was not measured")
	assert.Contains(t, out, "2 not measured")
}

func TestProfiles(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "p")
	_, out, err := briefly(t, "-run", "^dial$", "-only", "shm", "-cpuprofile", prefix)
	require.NoError(t, err, out)
	for _, r := range []role{roleClient, roleServer} {
		info, err := os.Stat(fmt.Sprintf("%s.dial.shm.%s.1.pprof", prefix, r))
		require.NoError(t, err)
		assert.Positive(t, info.Size())
	}
}

func TestConditionsReachTheChildren(t *testing.T) {
	under := func(t *testing.T, c condition, file string) (*stage, string) {
		s, err := newStage(t.Context(), c)
		if errors.As(err, new(unavailable)) {
			testenv.Missing(t, "%v", err)
		}
		require.NoError(t, err)
		p, err := s.spawn(t.Context(), job{Role: roleServer, Contender: tcp})
		require.NoError(t, err)
		var at endpoint
		require.NoError(t, p.Receive(&at))
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", at.PID, file))
		require.NoError(t, err)
		require.NoError(t, p.Stop())
		require.NoError(t, s.close())
		return s, string(text)
	}
	t.Run("one core", func(t *testing.T) {
		_, status := under(t, oneCore, "status")
		assert.Regexp(t, `Cpus_allowed_list:\s+\d+\n`, status)
	})
	t.Run("one proc", func(t *testing.T) {
		_, environ := under(t, oneProc, "environ")
		assert.True(t, strings.Contains(environ, "GOMAXPROCS=1\x00"))
	})
	t.Run("quota", func(t *testing.T) {
		s, groups := under(t, quota, "cgroup")
		assert.Contains(t, groups, filepath.Base(s.group.dir))
		assert.NoDirExists(t, s.group.dir)
	})
	t.Run("small server", func(t *testing.T) {
		s, groups := under(t, smallServer, "cgroup")
		assert.Contains(t, groups, filepath.Base(s.group.dir))
	})
	t.Run("crowded", func(t *testing.T) {
		s, _ := under(t, crowded, "status")
		require.Greater(t, len(s.hogs), runtime.NumCPU())
		for _, p := range s.hogs {
			assert.NoDirExists(t, fmt.Sprintf("/proc/%d", p.PID()), "a busy process was left running")
		}
	})
}

func TestCgroupPlaces(t *testing.T) {
	const v1 = "4:memory:/m\n3:cpuset:/a\n1:cpu,cpuacct:/b\n0::/c\n"
	assert.Equal(t, cgroupPlace{"/sys/fs/cgroup/cpu/b", false}, halfACore.places(v1)[0])
	assert.Equal(t, cgroupPlace{"/sys/fs/cgroup/memory/m", false}, littleMemory.places(v1)[0])
	assert.Equal(t, cgroupPlace{"/sys/fs/cgroup/user.slice", true}, halfACore.places("0::/user.slice/session.scope\n")[0])

	dir := t.TempDir()
	_, err := cgroupPlace{parent: dir}.make(halfACore)
	require.ErrorIs(t, err, os.ErrNotExist, "a directory that is no cgroup")
	left, _ := os.ReadDir(dir)
	assert.Empty(t, left)
}

func TestParseUCX(t *testing.T) {
	const out = "a warning, with a comma\n" +
		"iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n" +
		"20000,0.261,0.273,0.250,223.69,223.69,3664988,4000000\n"
	trips, err := parseUCX(out, pingPong)
	require.NoError(t, err)
	assert.Equal(t, 2e6, trips, "a round trip is twice its latency")
	writes, err := parseUCX(out, stream)
	require.NoError(t, err)
	assert.Equal(t, 4e6, writes)
	_, err = parseUCX("connect() failed\n", stream)
	assert.Error(t, err)
}

func TestRender(t *testing.T) {
	dir := t.TempDir()
	saved, drawn := filepath.Join(dir, "r.json"), filepath.Join(dir, "r.svg")
	require.NoError(t, results{Rows: []rowResult{{
		Name: "made-up", Table: "first", Shared: []float64{0.5},
		Lines: []lineResult{
			{"a <time>", bench.Nanoseconds, targets{tcp: 30, ucx: 1}, nil, map[contender][]float64{
				shm: {100, 200, 400}, tcp: {4000, 9000, 8000}, ucx: {50, 100, 200},
			}},
			{"a rate", bench.PerSecond, targets{tcp: 2, ucx: 1}, nil, map[contender][]float64{shm: {3000}, tcp: {1000}}},
			{"a share", bench.Cores, nil, &limit{0.05, true}, map[contender][]float64{shm: {0.2}, tcp: {0.04}}},
		},
		Gaps: []gap{{Contender: ucx, Reason: "absent"}},
	}}}.save(saved))

	var out bytes.Buffer
	require.NoError(t, run(t.Context(), []string{"-render", saved, "-svg", drawn}, &out, &out))
	assert.Contains(t, out.String(), "| a <time> | 200 ns | 8.00 µs | 100 ns | 40.0x (target 30x) | 0.50x, **short** of 1x |\n")
	assert.Contains(t, out.String(), "| 3.00x (target 2x) | not measured |\n")
	assert.Contains(t, out.String(), "| a share | 20.0%, **short** of at most 9.00% | 4.00% |")
	assert.Contains(t, out.String(), "50.0% of sdpnet's bytes took shared memory")
	assert.Contains(t, out.String(), "Targets: 2 met, 2 missed, 1 not measured.")
	assert.Contains(t, out.String(), "ucx was not measured: absent")

	page := filepath.Join(dir, "page.md")
	intoPage := func(text string) error {
		require.NoError(t, os.WriteFile(page, []byte(text), 0o644))
		return run(t.Context(), []string{"-render", saved, "-svg", drawn, "-page", page}, io.Discard, io.Discard)
	}
	require.ErrorContains(t, intoPage("prose\n"), "compare: machine")
	require.NoError(t, intoPage("prose\n"+strings.ReplaceAll(out.String(), "200 ns", "stale")))
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	assert.Equal(t, "prose\n"+out.String(), string(text))

	svg, err := os.ReadFile(drawn)
	require.NoError(t, err)
	var chart struct {
		Rects []struct {
			Class string  `xml:"class,attr"`
			X     float64 `xml:"x,attr"`
		} `xml:"rect"`
	}
	require.NoError(t, xml.Unmarshal(svg, &chart))
	bars := chart.Rects[3:] // after the page and the legend
	require.Len(t, bars, 3)
	assert.Equal(t, []string{"met", "met", "short"}, []string{bars[0].Class, bars[1].Class, bars[2].Class})
	assert.Equal(t, bars[0].X, bars[1].X, "gains start at 1x")
	assert.Less(t, bars[2].X, bars[0].X, "a loss lies to the left")
}

func TestStatesAreReportedApart(t *testing.T) {
	nearby, distant, moved := [2]float64{100, 110}, [2]float64{400, 420}, [2]float64{100, 400}
	res := results{Rows: []rowResult{{
		Lines: []lineResult{{"bulk", bench.PerSecond, targets{ucx: 1}, nil, map[contender][]float64{
			shm: {20, 12, 999, 999}, ucx: {40, 10, 1, 1},
		}}},
		Distances: map[contender][][2]float64{
			shm: {nearby, distant, moved, nearby}, ucx: {nearby, distant, distant, distant},
		},
	}}}
	assert.Contains(t, res.stateTable(), "| bulk | UCX | 20.0/s: 0.50x, **short** of 1x [1] | 12.0/s: 1.20x (target 1x) [1] |\n")

	res.Rows[0].Distances = map[contender][][2]float64{shm: {nearby}}
	assert.Contains(t, res.stateTable(), "105 ns (100 to 110): the host kept to one state")
}

func TestResidentSharedMemory(t *testing.T) {
	before, err := residentSharedMemory()
	require.NoError(t, err)
	f, err := newSegmentFile()
	require.NoError(t, err)
	defer f.Close()
	_, err = f.Write(make([]byte, 2*os.Getpagesize()))
	require.NoError(t, err)
	for range 2 {
		b, err := syscall.Mmap(int(f.Fd()), 0, ringSize, syscall.PROT_READ, syscall.MAP_SHARED)
		require.NoError(t, err)
		defer func() { assert.NoError(t, syscall.Munmap(b)) }()
	}
	after, err := residentSharedMemory()
	require.NoError(t, err)
	assert.Equal(t, 2*os.Getpagesize(), after-before, "two pages, mapped twice and never touched")
}

func TestBadUsage(t *testing.T) {
	for _, line := range []string{"-run nothing", "-run (", "-only quic", "-rounds 0", "-time 0", "extra", "-run http -only ucx"} {
		assert.ErrorIs(t, run(t.Context(), strings.Fields(line), io.Discard, io.Discard), errUsage, line)
	}
}
