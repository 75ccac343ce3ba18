package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/sdpnet/sdpnet/internal/bench"
)

type benchReport struct {
	Server       string        `json:"server,omitempty"`
	SmallMessage int           `json:"small_message_bytes"`
	LargeMessage int           `json:"large_message_bytes"`
	Parallel     int           `json:"connections"`
	Reverse      bool          `json:"reverse"`
	Rounds       int           `json:"rounds"`
	Results      []benchResult `json:"results"`
	Skipped      []skip        `json:"skipped"`

	pids []int // the processes whose CPU time counts
}

type benchResult struct {
	Transport string `json:"transport"`
	Median    figure `json:"round_trip_median_ns"`
	P99       figure `json:"round_trip_p99_ns"`
	Rate      figure `json:"messages_per_second"`
	Bandwidth figure `json:"bytes_per_second"`
	Dials     figure `json:"dials_per_second"`
	TripCPU   figure `json:"round_trip_cpu_ns"`
	SmallCPU  figure `json:"small_write_cpu_ns"`
	LargeCPU  figure `json:"large_write_cpu_ns"`
	DialCPU   figure `json:"dial_cpu_ns"`

	route route
}

type figure struct {
	Value      float64 `json:"value"`
	AgainstTCP float64 `json:"against_tcp,omitempty"` // above 1 when better

	rounds []float64
}

func (f *figure) add(v float64) { f.rounds = append(f.rounds, v) }

type skip struct {
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

// A benchColumn is one figure of each result.
type benchColumn struct {
	title string
	unit  bench.Unit
	of    func(*benchResult) *figure
	ratio bool // the table has room for the ratio to TCP
}

// speedColumns is how many of the columns go in the first table.
const speedColumns = 4

func (b *benchReport) columns() []benchColumn {
	small, large := sizeName(b.SmallMessage), sizeName(b.LargeMessage)
	return []benchColumn{
		{small + " round trip", bench.Nanoseconds, func(r *benchResult) *figure { return &r.Median }, true},
		{"its p99", bench.Nanoseconds, func(r *benchResult) *figure { return &r.P99 }, true},
		{small + " writes", bench.PerSecond, func(r *benchResult) *figure { return &r.Rate }, true},
		{large + " writes", bench.BytesPerSecond, func(r *benchResult) *figure { return &r.Bandwidth }, true},
		{"dials", bench.PerSecond, func(r *benchResult) *figure { return &r.Dials }, true},
		{"CPU: round trip", bench.Nanoseconds, func(r *benchResult) *figure { return &r.TripCPU }, false},
		{small + " write", bench.Nanoseconds, func(r *benchResult) *figure { return &r.SmallCPU }, false},
		{large + " write", bench.Nanoseconds, func(r *benchResult) *figure { return &r.LargeCPU }, false},
		{"dial", bench.Nanoseconds, func(r *benchResult) *figure { return &r.DialCPU }, false},
	}
}

func sizeName(n int) string {
	if n%(1<<10) == 0 {
		return fmt.Sprintf("%d KiB", n>>10)
	}
	return fmt.Sprintf("%d B", n)
}

// summarize works out the medians and the ratios from the rounds.
func (b *benchReport) summarize() {
	tcp := slices.IndexFunc(b.Results, func(r benchResult) bool { return r.Transport == "tcp" })
	for _, c := range b.columns() {
		for i := range b.Results {
			f := c.of(&b.Results[i])
			f.Value = bench.Median(f.rounds)
			if tcp >= 0 {
				// Zero, on an error, is no ratio.
				f.AgainstTCP, _ = c.unit.Speedup(f.rounds, c.of(&b.Results[tcp]).rounds)
			}
		}
	}
}

func (b *benchReport) write(w io.Writer) error {
	setting, whose := []string{"Between two processes on this host"}, "both processes"
	if b.Server != "" {
		setting[0], whose = "To "+b.Server, "this end"
	}
	if b.Parallel > 1 {
		setting = append(setting, fmt.Sprintf("on %d connections", b.Parallel))
	}
	if b.Reverse {
		setting = append(setting, "the server writing")
	}
	fmt.Fprintf(w, "%s; medians of %d rounds.\n", strings.Join(setting, ", "), b.Rounds)
	fmt.Fprintf(w, "In brackets: times better than TCP. CPU: of %s, for each operation.\n", whose)

	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	all := b.columns()
	for _, columns := range [][]benchColumn{all[:speedColumns], all[speedColumns:]} {
		fmt.Fprintln(t)
		for _, c := range columns {
			fmt.Fprint(t, "\t", c.title)
		}
		fmt.Fprintln(t)
		for _, r := range b.Results {
			fmt.Fprint(t, r.Transport)
			for _, c := range columns {
				fmt.Fprint(t, "\t", c.cell(&r))
			}
			fmt.Fprintln(t)
		}
	}
	for i, s := range b.Skipped {
		if i == 0 {
			fmt.Fprintln(t)
		}
		fmt.Fprintf(t, "%s was not measured: %s\n", s.Transport, s.Reason)
	}
	return t.Flush()
}

func (c benchColumn) cell(r *benchResult) string {
	switch f := c.of(r); {
	case f.Value == 0:
		return "-"
	case c.ratio && f.AgainstTCP > 0 && r.Transport != "tcp":
		return fmt.Sprintf("%s (%s)", c.unit.Format(f.Value), bench.FormatRatio(f.AgainstTCP))
	default:
		return c.unit.Format(f.Value)
	}
}
