//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// results is what -json saves and -render reads. It holds every round's
// figure; medians and ratios are worked out when they are shown.
type results struct {
	Machine machine     `json:"machine"`
	Date    string      `json:"date"`
	Rounds  int         `json:"rounds"`
	Time    string      `json:"time"`
	Rows    []rowResult `json:"rows"`
}

type machine struct {
	CPU    string `json:"cpu"`
	Cores  int    `json:"cores"`
	Kernel string `json:"kernel"`
	Go     string `json:"go"`

	// Settings are the environment variables that make a run other than default.
	Settings []string `json:"settings,omitempty"`
}

type rowResult struct {
	Name  string       `json:"name"`
	Table string       `json:"table"`
	Lines []lineResult `json:"lines"`
	Gaps  []gap        `json:"gaps,omitempty"`

	// Distances has what coreDistance read before and after each round.
	Distances map[contender][][2]float64 `json:"core_distances_ns"`

	// Shared has, for each round, the share of our bytes that took shared memory.
	Shared []float64 `json:"shared,omitempty"`
}

// A gap says why a contender has no figures.
type gap struct {
	Contender contender `json:"contender"`
	Reason    string    `json:"reason"`
	Failed    bool      `json:"failed"` // as against not available here
}

type lineResult struct {
	Title   string                  `json:"title"`
	Unit    bench.Unit              `json:"unit"`
	Targets targets                 `json:"targets,omitempty"`
	Limit   *limit                  `json:"limit,omitempty"`
	Rounds  map[contender][]float64 `json:"rounds"`
}

// A verdict is how sdpnet did against one baseline.
type verdict struct {
	speedup float64 // above 1 when sdpnet is better
	target  float64 // zero if there is none
}

func (v verdict) short() bool { return v.speedup < v.target }

func (l lineResult) against(c contender) (verdict, bool) {
	speedup, err := l.Unit.Speedup(l.Rounds[shm], l.Rounds[c])
	return verdict{speedup, l.Targets[c]}, err == nil
}

// withinLimit returns the most that our figure should be, and whether it is
// more. The last result is false if there is no limit or no figure.
func (l lineResult) withinLimit() (most float64, short, ok bool) {
	if l.Limit == nil || len(l.Rounds[shm]) == 0 || l.Limit.AboveTCP && len(l.Rounds[tcp]) == 0 {
		return 0, false, false
	}
	if most = l.Limit.Most; l.Limit.AboveTCP {
		most += bench.Median(l.Rounds[tcp])
	}
	return most, bench.Median(l.Rounds[shm]) > most, true
}

// median is c's figure as text, or empty.
func (l lineResult) median(c contender) string {
	if len(l.Rounds[c]) == 0 {
		return ""
	}
	return l.Unit.Format(bench.Median(l.Rounds[c]))
}

// score counts the targets that were met, missed, and not measured.
func (r results) score() (met, missed, open int) {
	count := func(short, measured bool) {
		switch {
		case !measured:
			open++
		case short:
			missed++
		default:
			met++
		}
	}
	for _, row := range r.Rows {
		for _, l := range row.Lines {
			for c := range l.Targets {
				v, ok := l.against(c)
				count(v.short(), ok)
			}
			if _, short, ok := l.withinLimit(); l.Limit != nil {
				count(short, ok)
			}
		}
	}
	return met, missed, open
}

func (r results) failed() bool {
	return slices.ContainsFunc(r.Rows, func(row rowResult) bool {
		return slices.ContainsFunc(row.Gaps, func(g gap) bool { return g.Failed })
	})
}

func (r results) describe() string {
	m := r.Machine
	s := fmt.Sprintf("%s, %d cores, Linux %s, %s, %s. Medians over rounds: %d of %s.",
		m.CPU, m.Cores, m.Kernel, m.Go, r.Date, r.Rounds, r.Time)
	if len(m.Settings) > 0 {
		s += " With " + strings.Join(m.Settings, " ") + "."
	}
	return s
}

func newResults(p plan) results {
	m := machine{CPU: runtime.GOARCH, Cores: runtime.NumCPU(), Go: runtime.Version()}
	info, _ := os.ReadFile("/proc/cpuinfo") // the architecture will do without it
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			m.CPU = strings.TrimSpace(value)
			break
		}
	}
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		m.Kernel, _, _ = strings.Cut(unix.ByteSliceToString(name.Release[:]), "-")
	}
	for _, v := range os.Environ() {
		key, _, _ := strings.Cut(v, "=")
		if strings.HasPrefix(key, "SDPNET_") || slices.Contains([]string{"GOMAXPROCS", "GOGC", "GODEBUG"}, key) {
			m.Settings = append(m.Settings, v)
		}
	}
	return results{Machine: m, Date: time.Now().UTC().Format(time.DateOnly), Rounds: p.rounds, Time: p.time.String()}
}

func (r results) save(path string) error {
	b, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(b, '\n'), 0o644)
}

func loadResults(path string) (results, error) {
	var r results
	b, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(b, &r); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	if len(r.Rows) == 0 {
		return r, fmt.Errorf("%s holds no results", path)
	}
	return r, nil
}
