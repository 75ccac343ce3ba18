package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/perf/benchfmt"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// results are those of one run.
type results struct {
	caption string
	rounds  map[string][]job.Figures // by the name of a cell
}

func readResults(in io.Reader) (results, error) {
	r, reader := results{rounds: map[string][]job.Figures{}}, benchfmt.NewReader(in, "")
	for reader.Scan() {
		switch record := reader.Result().(type) {
		case *benchfmt.SyntaxError:
			return r, record
		case *benchfmt.Result:
			got, is := job.Figures{}, record.GetConfig
			for _, v := range record.Values {
				got[cmp.Or(v.OrigUnit, v.Unit)] = cmp.Or(v.OrigValue, v.Value)
			}
			r.rounds[record.Name.String()] = append(r.rounds[record.Name.String()], got)
			r.caption = fmt.Sprintf("Over %s. %s, Linux %s, %s, %s. Rounds of %s.", is("path"), is("cpu"), is("kernel"), is("go"), is("date"), is("time"))
		}
	}
	return r, reader.Err()
}

func (r results) values(row row, w way, unit string) (values []float64) {
	for _, got := range r.rounds[cell{row: row, way: w}.String()] {
		if v, ok := got[cmp.Or(unit, "ns/op")]; ok {
			values = append(values, v)
		}
	}
	return values
}

// gains returns how many times better w did than l's baseline, in each round.
func (r results) gains(row row, l line, w way) (gains []float64) {
	ours, theirs := r.values(row, w, l.unit), r.values(row, l.against, l.unit)
	for i := range min(len(ours), len(theirs)) {
		gains = append(gains, theirs[i]/ours[i])
	}
	return gains
}

// table returns t in Markdown, or nothing if r has none of its rows.
func (r results) table(t *table) string {
	var body strings.Builder
	for _, row := range t.rows {
		for _, l := range row.allLines() {
			baseline, columns, shares := r.values(row, l.against, l.unit), [2]string{}, []string{}
			for _, w := range row.subjects(l) {
				if len(r.gains(row, l, w)) == 0 {
					continue
				}
				column := 0
				if w.build == hooked.build {
					column = 1
				}
				columns[column] = r.verdict(row, l, w)
				if share := r.values(row, w, "fast-%"); len(share) > 0 {
					shares = append(shares, fmt.Sprintf("%.0f%%", bench.Median(share)))
				}
			}
			if columns == [2]string{} {
				continue
			}
			title, target := row.title, ""
			if detail := cmp.Or(l.title, l.of.title); detail != "" && (l.title != "" || l.of.build != hooked.build) {
				title += ": " + detail
			}
			if l.target > 0 {
				target = fmt.Sprintf("%.3gx", l.target)
			} else if l.above > 0 {
				target = "+" + format(row, l.unit, l.above)
			}
			verdicts := strings.Join(columns[:], " | ")
			if row.program != nil {
				verdicts = columns[1]
			}
			fmt.Fprintf(&body, "| %s | %s, %s | %s | %s | %s |\n", title, l.against.title, format(row, l.unit, bench.Median(baseline)),
				verdicts, target, strings.Join(slices.Compact(shares), ", "))
		}
	}
	if body.Len() == 0 {
		return ""
	}
	if first := t.rows[0]; first.program != nil {
		return "\n" + r.caption + "\n\n| Work | Against | " + first.subjects(first.lines[0])[0].name + " | Target | Fast path |\n|---|---|--:|--:|--:|\n" + body.String()
	}
	return "\n" + r.caption + "\n\n| Work | Against | Library | sdpgo | Target | Fast path |\n|---|---|--:|--:|--:|--:|\n" + body.String()
}

// verdict gives w's median, and its gain with the range of the rounds.
func (r results) verdict(row row, l line, w way) string {
	ours, gains := bench.Median(r.values(row, w, l.unit)), r.gains(row, l, w)
	text := format(row, l.unit, ours)
	if l.unit != "allocs/op" && l.unit != "syscalls/op" && l.above == 0 {
		text += ", " + bench.FormatRatio(bench.Median(gains))
		if len(gains) > 1 {
			text += fmt.Sprintf(" (%s to %s)", twoDigits(slices.Min(gains)), twoDigits(slices.Max(gains)))
		}
	}
	if bench.Median(gains) < l.target || l.above > 0 && ours > bench.Median(r.values(row, l.against, l.unit))+l.above {
		text += ", **short**"
	}
	return text
}

func twoDigits(v float64) string {
	return fmt.Sprintf("%.*f", max(0, 1-int(math.Floor(math.Log10(v)))), v)
}

// format writes a figure. The time of an operation becomes a rate where that says more.
func format(row row, unit string, v float64) string {
	j := row.job
	oneWay := j.Kind == job.Writes || j.Kind == job.Commit || j.Kind == job.SlowReader
	switch {
	case unit == "B/conn":
		return fmt.Sprintf("%.1f KiB", v/1024)
	case unit == "allocs/op" || unit == "syscalls/op":
		return fmt.Sprintf("%.4f", v)
	case unit == "" && oneWay && j.Size > 64:
		return bench.BytesPerSecond.Format(1e9 / v * float64(j.Size))
	case unit == "" && (oneWay || j.Conns > 1):
		return bench.PerSecond.Format(1e9 / v)
	}
	return bench.Nanoseconds.Format(v)
}

// farFactor is how many times the distance of near cores that of far ones is at least.
const farFactor = 1.8

// states returns the first table's gains apart for the rounds in which the cores were
// near each other, and for those in which they were far.
func (r results) states() string {
	var distances []float64
	for _, rounds := range r.rounds {
		for _, got := range rounds {
			if d, ok := got["cores-ns"]; ok {
				distances = append(distances, d)
			}
		}
	}
	if len(distances) == 0 || r.table(tables[0]) == "" {
		return ""
	}
	slices.Sort(distances)
	stray := len(distances) / 50 // so that one odd reading makes no state
	near, far := distances[stray], distances[len(distances)-1-stray]
	text := fmt.Sprintf("\nA cache line's round trip between the cores took from %.0f to %.0f ns.", near, far)
	if far < farFactor*near {
		return text + " The host kept to one state.\n"
	}
	text += " The number of rounds is in brackets.\n\n| The library | Against | Near | Far |\n|---|---|--:|--:|\n"
	isFar := func(got job.Figures) bool { return got["cores-ns"] > math.Sqrt(near*far) }
	for _, row := range tables[0].rows {
		for _, l := range row.lines {
			ours, theirs := r.rounds[cell{row: row, way: library}.String()], r.rounds[cell{row: row, way: l.against}.String()]
			gains := map[bool][]float64{}
			for i := range min(len(ours), len(theirs)) {
				if ours[i]["cores-ns"] > 0 && theirs[i]["cores-ns"] > 0 && isFar(ours[i]) == isFar(theirs[i]) {
					gains[isFar(ours[i])] = append(gains[isFar(ours[i])], theirs[i]["ns/op"]/ours[i]["ns/op"])
				}
			}
			in := map[bool]string{}
			for state, g := range gains {
				in[state] = fmt.Sprintf("%s [%d]", bench.FormatRatio(bench.Median(g)), len(g))
			}
			if len(in) > 0 && l.target > 0 && l.of.name == "" {
				text += fmt.Sprintf("| %s | %s | %s | %s |\n", row.title, l.against.title, in[false], in[true])
			}
		}
	}
	return text
}

var section = regexp.MustCompile(`(?s)<!-- bench: (\w+) -->\n.*?<!-- end -->`)

// writeDocs draws the charts, and fills each marked section of the pages with a table
// for each run that has its rows. A section that no run has stays as it is.
func writeDocs(resultsDir, docsDir string) error {
	texts, files := map[string]string{}, map[string]string{}
	runs, _ := filepath.Glob(filepath.Join(resultsDir, "*.txt")) // the pattern is well formed
	for _, name := range runs {
		text, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		r, err := readResults(strings.NewReader(string(text)))
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		for _, t := range tables {
			texts[t.name] += r.table(t)
		}
		if states := r.states(); states != "" {
			texts["states"] += states
		}
		if r.table(tables[0]) != "" {
			files[filepath.Join(docsDir, "performance.svg")] = r.speedChart(tables[0])
		}
		if r.table(tables[1]) != "" {
			files[filepath.Join(docsDir, "performance-lengths.svg")] = r.lengthChart(tables[1])
		}
	}
	pages, _ := filepath.Glob(filepath.Join(docsDir, "*.md"))
	further, _ := filepath.Glob(filepath.Join(resultsDir, "*.md"))
	for _, name := range append(pages, further...) {
		page, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		files[name] = section.ReplaceAllStringFunc(string(page), func(old string) string {
			if name := section.FindStringSubmatch(old)[1]; texts[name] != "" {
				return "<!-- bench: " + name + " -->\n" + texts[name] + "\n<!-- end -->"
			}
			return old
		})
	}
	for name, text := range files {
		if err := os.WriteFile(name, []byte(text), 0o666); err != nil {
			return err
		}
	}
	return nil
}
