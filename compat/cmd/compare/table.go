//go:build linux

package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const ratioNote = "A ratio is the median over rounds of how many times better sdpnet did: " +
	"more for a rate, less for a time."

func (c contender) title() string {
	return map[contender]string{
		shm: "sdpnet", tcp: "TCP", unixSock: "Unix socket", ucx: "UCX", hardware: "hardware limit", none: "no transport",
	}[c]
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

// notes says what a reader of the row's figures has to know.
func (row rowResult) notes() (notes []string) {
	if len(row.Shared) > 0 {
		if share := bench.Median(row.Shared); share < nearlyAll {
			notes = append(notes, fmt.Sprintf("%.1f%% of sdpnet's bytes took shared memory, and the rest TCP.", 100*share))
		}
	}
	for _, g := range row.Gaps {
		notes = append(notes, g.String())
	}
	return notes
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
	outcome := map[bool]string{false: "met", true: "SHORT"}
	for _, l := range row.Lines {
		fmt.Fprintf(w, "%s [%s]\n", l.Title, row.Name)
		for _, c := range contenders {
			figures := l.Rounds[c]
			if len(figures) == 0 {
				continue
			}
			spread := "(" + l.Unit.Format(slices.Min(figures)) + " to " + l.Unit.Format(slices.Max(figures)) + ")"
			text := fmt.Sprintf("  %-4s %10s  %-26s", c, l.median(c), spread)
			if most, short, ok := l.withinLimit(); ok && c == shm {
				text += fmt.Sprintf("%9starget at most %s: %s", "", l.Unit.Format(most), outcome[short])
			}
			if v, ok := l.against(c); ok && c != shm {
				text += fmt.Sprintf("%7s", bench.FormatRatio(v.speedup))
				if v.target > 0 {
					text += "  target " + formatTarget(v.target) + ": " + outcome[v.short()]
				}
			}
			fmt.Fprintln(w, strings.TrimRight(text, " "))
		}
	}
	for _, note := range row.notes() {
		fmt.Fprintf(w, "  %s\n", note)
	}
}
