//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// A block is a part of the performance page that comes from the results. In the
// page it stands between two comments, and the first has its name.
type block struct{ name, text string }

const blockEnd = "<!-- end -->\n"

func (b block) start() string  { return "<!-- compare: " + b.name + " -->\n" }
func (b block) String() string { return b.start() + "\n" + b.text + "\n" + blockEnd }

// replaceIn returns page with b in the place of the block that has its name.
func (b block) replaceIn(page string) (string, error) {
	before, rest, started := strings.Cut(page, b.start())
	old, after, ended := strings.Cut(rest, blockEnd)
	if !started || !ended || strings.Contains(old, "<!-- compare:") {
		return "", fmt.Errorf("the page needs the lines %q and %q", b.start(), blockEnd)
	}
	return before + b.String() + after, nil
}

func (r results) blocks() []block {
	blocks := []block{{"machine", r.describe() + "\n" + ratioNote + "\n" + r.summary() + "\n"}}
	for rest := r.Rows; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].Table == rest[0].Table {
			n++
		}
		blocks = append(blocks, block{rest[0].Table, figureTable(rest[:n])})
		rest = rest[n:]
	}
	return append(blocks, block{"states", r.stateTable()})
}

// markdownTable leaves out the columns that are empty below the heading.
func markdownTable(heading []string, body [][]string) string {
	rule := append([]string{"---"}, slices.Repeat([]string{"--:"}, len(heading)-1)...)
	var text strings.Builder
	for _, cells := range append([][]string{heading, rule}, body...) {
		for i, cell := range cells {
			if slices.ContainsFunc(body, func(cells []string) bool { return cells[i] != "" }) {
				text.WriteString("| " + cell + " ")
			}
		}
		text.WriteString("|\n")
	}
	return text.String()
}

// baselines are the contenders that targets refer to.
var baselines = []contender{tcp, ucx, hardware}

func figureTable(rows []rowResult) string {
	heading := []string{"workload"}
	for _, c := range contenders {
		heading = append(heading, c.title())
	}
	for _, c := range baselines {
		heading = append(heading, "against "+c.title())
	}
	var (
		body  [][]string
		notes string
	)
	for _, row := range rows {
		for _, l := range row.Lines {
			cells := []string{l.Title}
			for _, c := range contenders {
				cells = append(cells, l.median(c))
			}
			if most, short, ok := l.withinLimit(); ok {
				cells[1] += markTarget(short, "at most "+l.Unit.Format(most))
			}
			for _, c := range baselines {
				cells = append(cells, l.markdownVerdict(c))
			}
			body = append(body, cells)
		}
		for _, note := range row.notes() {
			notes += fmt.Sprintf("\nIn `%s`, %s\n", row.Name, note)
		}
	}
	return markdownTable(heading, body) + notes
}

// stateTable gives each ratio that has a target for each state of the host.
func (r results) stateTable() string {
	farFrom := r.farFrom()
	if math.IsInf(farFrom, 1) {
		return r.describeStates() + "\n"
	}
	var body [][]string
	for _, row := range r.Rows {
		for _, l := range row.Lines {
			for _, c := range baselines {
				if _, ok := l.against(c); !ok || l.Targets[c] == 0 {
					continue
				}
				cells := []string{l.Title, c.title()}
				for _, s := range states {
					cell, part := "no round", row.within(l, c, s, farFrom)
					if n := len(part.Rounds[shm]); n > 0 {
						cell = fmt.Sprintf("%s: %s [%d]", part.median(shm), part.markdownVerdict(c), n)
					}
					cells = append(cells, cell)
				}
				body = append(body, cells)
			}
		}
	}
	return r.describeStates() + "\nA round counts for a state that held before and after both its measurements. " +
		"The number of such rounds is in square brackets.\n\n" +
		markdownTable([]string{"workload", "against", "near cores", "far cores"}, body)
}

func markTarget(short bool, target string) string {
	if short {
		return ", **short** of " + target
	}
	return " (target " + target + ")"
}

func (l lineResult) markdownVerdict(c contender) string {
	v, ok := l.against(c)
	switch {
	case !ok && v.target > 0:
		return "not measured"
	case !ok:
		return ""
	case v.target > 0:
		return bench.FormatRatio(v.speedup) + markTarget(v.short(), formatTarget(v.target))
	}
	return bench.FormatRatio(v.speedup)
}
