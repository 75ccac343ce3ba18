//go:build linux

package main

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const ratioNote = "A ratio is the median over rounds of how many times better shared memory did: " +
	"more for a rate, less for a time."

func (c contender) title() string {
	switch c {
	case shm:
		return "shared memory"
	case tcp:
		return "TCP loopback"
	case unixSock:
		return "Unix socket"
	case ucx:
		return "UCX"
	}
	return "hardware limit"
}

func formatTarget(t float64) string {
	return strconv.FormatFloat(math.Round(t*100)/100, 'f', -1, 64) + "x"
}

func (g gap) String() string {
	if g.Failed {
		return fmt.Sprintf("%s FAILED: %s", g.Contender, g.Reason)
	}
	return fmt.Sprintf("%s was not measured: %s", g.Contender, g.Reason)
}

func (r results) summary() string {
	met, missed, open := r.score()
	s := fmt.Sprintf("Targets: %d met, %d missed", met, missed)
	if open > 0 {
		s += fmt.Sprintf(", %d not measured", open)
	}
	return s + "."
}

// writeText writes one row for a terminal, with a line for each contender.
func (row rowResult) writeText(w io.Writer) {
	for _, l := range row.Lines {
		fmt.Fprintf(w, "%s [%s]\n", l.Title, row.Name)
		for _, c := range contenders {
			figures := l.Rounds[c]
			if len(figures) == 0 {
				continue
			}
			low, high := figures[0], figures[0]
			for _, f := range figures {
				low, high = min(low, f), max(high, f)
			}
			text := fmt.Sprintf("  %-4s %10s  %-26s", c, l.median(c), "("+l.Unit.Format(low)+" to "+l.Unit.Format(high)+")")
			if v, ok := l.against(c); ok && c != shm {
				text += fmt.Sprintf("%7s", bench.FormatRatio(v.speedup))
				switch {
				case v.short():
					text += "  target " + formatTarget(v.target) + ": SHORT"
				case v.target > 0:
					text += "  target " + formatTarget(v.target) + ": met"
				}
			}
			fmt.Fprintln(w, strings.TrimRight(text, " "))
		}
	}
	for _, g := range row.Gaps {
		fmt.Fprintf(w, "  %s\n", g)
	}
}

func (r results) writeMarkdown(w io.Writer) {
	cells := []string{"workload"}
	for _, c := range contenders {
		cells = append(cells, c.title())
	}
	cells = append(cells, "against TCP", "against UCX")
	fmt.Fprintf(w, "| %s |\n|---|%s\n", strings.Join(cells, " | "), strings.Repeat("--:|", len(cells)-1))
	for _, row := range r.Rows {
		for _, l := range row.Lines {
			cells = append(cells[:0], l.Title)
			for _, c := range contenders {
				cells = append(cells, l.median(c))
			}
			cells = append(cells, l.markdownVerdict(tcp), l.markdownVerdict(ucx))
			fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | "))
		}
	}
	fmt.Fprintf(w, "\n%s\n%s\n%s\n", r.describe(), ratioNote, r.summary())
	for _, row := range r.Rows {
		for _, g := range row.Gaps {
			fmt.Fprintf(w, "\nIn `%s`, %s\n", row.Name, g)
		}
	}
}

func (l lineResult) markdownVerdict(c contender) string {
	v, ok := l.against(c)
	switch {
	case !ok && v.target > 0:
		return "not measured"
	case !ok:
		return ""
	case v.short():
		return fmt.Sprintf("%s, **short** of %s", bench.FormatRatio(v.speedup), formatTarget(v.target))
	case v.target > 0:
		return fmt.Sprintf("%s (target %s)", bench.FormatRatio(v.speedup), formatTarget(v.target))
	}
	return bench.FormatRatio(v.speedup)
}
