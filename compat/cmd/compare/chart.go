//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"html"
	"math"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// The chart's layout, in pixels.
const (
	chartWidth = 860
	plotLeft   = 320
	plotRight  = 750
	plotTop    = 84
	rowHeight  = 22
)

// The chart paints its own background, so it can be read on any page, whether
// or not the page's theme agrees with the reader's system.
const chartStyle = `
text{font:13px system-ui,sans-serif;fill:#1f2328}
.head{font-weight:600;font-size:14px}.end{text-anchor:end}.mid{text-anchor:middle}.faint{fill:#59636e;font-size:12px}
.page{fill:#fff}.grid{stroke:#d1d9e0}.even{stroke:#59636e}.target{stroke:#1f2328;stroke-width:2.5}
.met{fill:#54aeff}.short{fill:#fb8f44}
@media (prefers-color-scheme:dark){
text{fill:#f0f6fc}.faint{fill:#9198a1}.page{fill:#0d1117}.grid{stroke:#30363d}.even{stroke:#9198a1}
.target{stroke:#f0f6fc}.met{fill:#1f6feb}.short{fill:#bd561d}}
`

// A bar is one line of the chart: a verdict, or a heading if it has none.
type bar struct {
	title string
	verdict
}

// bars lists the verdicts that have a target, under a heading for each baseline.
func (r results) bars() []bar {
	var bars []bar
	for _, c := range baselines {
		heading := []bar{{title: "Against " + c.title()}}
		for _, row := range r.Rows {
			for _, l := range row.Lines {
				if v, ok := l.against(c); ok && v.target > 0 && v.speedup > 0 {
					bars = append(append(bars, heading...), bar{l.Title, v})
					heading = nil
				}
			}
		}
	}
	return bars
}

// chart draws the speed-ups as an SVG image: bars from 1x on a log scale, with
// a mark at each target.
func (r results) chart() ([]byte, error) {
	bars := r.bars()
	if len(bars) == 0 {
		return nil, errors.New("the results hold no ratio with a target to draw")
	}
	low, high := 0.5, 2.0
	for _, b := range bars {
		if b.target > 0 {
			low, high = min(low, b.speedup, b.target), max(high, b.speedup, b.target)
		}
	}
	low, high = low/1.1, high*1.1
	x := func(ratio float64) float64 {
		return plotLeft + (plotRight-plotLeft)*math.Log(ratio/low)/math.Log(high/low)
	}

	var svg bytes.Buffer
	put := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	text := func(class string, x float64, y int, s string) {
		put(`<text class="%s" x="%.1f" y="%d">%s</text>`, class, x, y, html.EscapeString(s))
	}
	upright := func(class string, x float64, from, to int) {
		put(`<line class="%s" x1="%.1f" x2="%.1f" y1="%d" y2="%d"/>`, class, x, x, from, to)
	}
	box := func(class string, x, width float64, y int) {
		put(`<rect class="%s" x="%.1f" y="%d" width="%.1f" height="12"/>`, class, x, y, width)
	}

	const title = "sdpnet on one host: times better than the baseline (log scale)"
	bottom := plotTop + len(bars)*rowHeight
	put(`<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d">`, chartWidth, bottom+56)
	put(`<title>%s</title><style>%s</style>`, title, chartStyle)
	put(`<rect class="page" width="100%%" height="100%%" rx="6"/>`)
	text("head", 16, 26, title)
	box("met", 16, 18, 38)
	text("faint", 40, 48, "meets its target")
	box("short", 156, 18, 38)
	text("faint", 180, 48, "falls short")
	upright("target", 266, 35, 53)
	text("faint", 274, 48, "target")

	steps := []float64{1, 2, 5}
	if high/low > 2000 {
		steps = steps[:1]
	}
	for decade := math.Floor(math.Log10(low)); decade <= math.Log10(high); decade++ {
		for _, step := range steps {
			tick, class := step*math.Pow(10, decade), "grid"
			if tick < low || tick > high {
				continue
			}
			if tick == 1 {
				class = "even"
			}
			upright(class, x(tick), plotTop, bottom)
			for _, y := range []int{plotTop - 6, bottom + 16} {
				text("faint mid", x(tick), y, fmt.Sprintf("%.3gx", tick))
			}
		}
	}

	for i, b := range bars {
		y := plotTop + i*rowHeight
		if b.target == 0 {
			text("head", 16, y+16, b.title)
			continue
		}
		class, label := "met", bench.FormatRatio(b.speedup)
		if b.short() {
			class, label = "short", "short: "+label
		}
		text("end", plotLeft-10, y+16, b.title)
		box(class, min(x(1), x(b.speedup)), max(math.Abs(x(b.speedup)-x(1)), 1), y+5)
		upright("target", x(b.target), y+2, y+20)
		text("end", chartWidth-20, y+16, label)
	}
	text("faint", 16, bottom+42, r.describe())
	put(`</svg>`)
	return svg.Bytes(), nil
}
