package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

var colors = map[string]string{library.name: "#0072b2", hooked.name: "#d55e00"}

// A canvas holds the elements of an SVG picture.
type canvas struct{ strings.Builder }

func (c *canvas) text(x, y float64, anchor, color, text string) {
	fmt.Fprintf(c, `<text x="%.0f" y="%.0f" text-anchor="%s" fill="%s">%s</text>`+"\n", x, y, anchor, color, html.EscapeString(text))
}

// line joins points, which are pairs of x and y.
func (c *canvas) line(color string, width int, dashes string, points ...float64) {
	fmt.Fprintf(c, `<polyline points="%s" fill="none" stroke="%s" stroke-width="%d" stroke-dasharray="%s"/>`+"\n",
		strings.Trim(fmt.Sprintf("%.0f", points), "[]"), color, width, dashes)
}

func (c *canvas) picture(title string, height float64) string {
	c.text(10, 20, "start", "black", title)
	c.text(700, 20, "end", colors[library.name], library.title)
	c.text(750, 20, "end", colors[hooked.name], hooked.title)
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="760" height="%.0f" font-family="sans-serif" font-size="12">`+
		"\n"+`<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", height, c)
}

// scale places the values from least to most between two coordinates, by their logarithms.
func scale(least, most, from, to float64) func(float64) float64 {
	return func(v float64) float64 {
		return from + (to-from)*math.Log(min(max(v, least), most)/least)/math.Log(most/least)
	}
}

// speedChart draws a bar for each gain that has a target.
func (r results) speedChart(t *table) string {
	var bars, c canvas
	x, y := scale(0.5, 150, 290, 710), 40.0
	for _, row := range t.rows {
		for _, l := range row.lines {
			top := y
			for _, w := range row.subjects(l) {
				if gains := r.gains(row, l, w); len(gains) > 0 && l.target > 0 && l.of.name == "" {
					gain := bench.Median(gains)
					bars.line(colors[w.name], 10, "none", x(1), y+6, x(gain), y+6)
					bars.text(x(max(gain, 1))+5, y+10, "start", "black", bench.FormatRatio(gain))
					y += 13
				}
			}
			if y > top {
				bars.text(280, (top+y)/2+4, "end", "black", row.title+", against "+l.against.title)
				y += 8
			}
		}
	}
	for _, gain := range []float64{0.5, 1, 2, 5, 10, 20, 50, 100} {
		c.line("#ddd", 1, "none", x(gain), 34, x(gain), y)
		c.text(x(gain), y+14, "middle", "black", fmt.Sprint(gain, "x"))
	}
	c.WriteString(bars.String())
	return c.picture("How many times better shared memory is", y+24)
}

// lengthChart plots the gain over a connection's length, in round trips and in bytes.
func (r results) lengthChart(t *table) string {
	var c canvas
	y := scale(0.3, 50, 300, 40)
	for i, kind := range []job.Kind{job.Visits, job.Deliveries} {
		left, most, each := 50+370*float64(i), []float64{1e3, 1e4}[i], []string{"round trips of 64 B", "kB uploaded"}[i]
		x := scale(1, most, left, left+315)
		for _, gain := range []float64{0.5, 1, 2, 5, 10, 20, 50} {
			c.line("#ddd", 1, "none", x(1), y(gain), x(most), y(gain))
			c.text(left-5, y(gain)+4, "end", "black", fmt.Sprint(gain, "x"))
		}
		c.line("black", 1, "none", x(1), y(1), x(most), y(1))
		for n := 1.0; n <= most; n *= 10 {
			c.text(x(n), 316, "middle", "black", fmt.Sprint(n))
		}
		c.text(left+160, 334, "middle", "black", each+" on each connection")
		for _, w := range []way{library, hooked} {
			points := map[bool][]float64{}
			for _, row := range slices.DeleteFunc(slices.Clone(t.rows), func(row row) bool { return row.job.Kind != kind }) {
				length := float64(row.job.Count)
				if kind == job.Deliveries {
					length *= float64(row.job.Size) / 1000
				}
				if gains := r.gains(row, row.lines[0], w); len(gains) > 0 {
					points[row.job.Fresh] = append(points[row.job.Fresh], x(length), y(bench.Median(gains)))
				}
			}
			c.line(colors[w.name], 2, "none", points[false]...)
			c.line(colors[w.name], 2, "5 4", points[true]...)
		}
	}
	return c.picture("Rate over TCP's, by the length of a connection. Dashed: each from a new process", 344)
}
