//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const usage = `Usage: scripts/compare [flags]

Measures sdpnet against TCP loopback, Unix sockets, UCX and the hardware's
limits, between two processes. All rows take about eight minutes.

  scripts/compare -json docs/performance.json
  scripts/compare -render docs/performance.json -page docs/performance.md
  scripts/compare -run '^http' -only shm,tcp -rounds 3
  scripts/compare -run '^dial$' -only shm -time 2s -cpuprofile /tmp/p
  go tool pprof -top /tmp/p.dial.shm.client.*.pprof

Flags:
`

// errUsage stands for a complaint that has been printed.
var errUsage = errors.New("bad usage")

func main() {
	bench.RunIfPeer(job.do)
	// Ending in good order on each of these is what removes the cgroup.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	switch {
	case err == nil, errors.Is(err, flag.ErrHelp):
	case errors.Is(err, errUsage):
		os.Exit(2)
	default:
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	p, pattern := plan{only: contenders}, regexp.MustCompile("")
	flags := flag.NewFlagSet("compare", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Usage = func() {
		fmt.Fprint(stderr, usage)
		flags.PrintDefaults()
	}
	flags.Func("run", "measure only the rows whose names or tables match `REGEXP`", func(s string) (err error) {
		pattern, err = regexp.Compile(s)
		return err
	})
	flags.Func("only", "measure only this comma `LIST` of shm, tcp, unix, ucx, hw, none", func(s string) error {
		p.only = nil
		for name := range strings.SplitSeq(s, ",") {
			if !slices.Contains(contenders, contender(name)) {
				return fmt.Errorf("unknown contender %q", name)
			}
			p.only = append(p.only, contender(name))
		}
		return nil
	})
	flags.IntVar(&p.rounds, "rounds", 5, "how many times each contender runs in each row; the slowest rows stop sooner")
	flags.DurationVar(&p.time, "time", 300*time.Millisecond, "length of one measurement; rows that settle slowly take a multiple")
	flags.StringVar(&p.profile, "cpuprofile", "", "write both processes' CPU profiles to `PREFIX`.ROW.CONTENDER.ROLE.ROUND.pprof")
	var (
		list     = flags.Bool("list", false, "print the table and name of each row")
		jsonPath = flags.String("json", "", "save the results in `FILE`")
		saved    = flags.String("render", "", "measure nothing: print the results in `FILE` as Markdown tables, and draw the chart")
		pagePath = flags.String("page", "", "with -render, replace the tables in this Markdown `FILE` instead of printing them")
		svgPath  = flags.String("svg", "docs/performance.svg", "the `FILE` that -render draws the chart in")
	)
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return err
	} else if err != nil {
		return errUsage
	}

	rows := slices.DeleteFunc(allRows(), func(r row) bool {
		return !pattern.MatchString(r.name) && !pattern.MatchString(r.table) ||
			!slices.ContainsFunc(r.contenders, func(c contender) bool { return slices.Contains(p.only, c) })
	})
	complain := func(s string) error {
		fmt.Fprintln(stderr, "compare:", s)
		return errUsage
	}
	switch {
	case flags.NArg() > 0:
		return complain("unexpected argument " + flags.Arg(0))
	case p.rounds < 1 || p.time <= 0:
		return complain("-rounds and -time must be above zero")
	case len(rows) == 0:
		return complain("no row matches; -list names them")
	case *saved != "":
		return render(*saved, *pagePath, *svgPath, stdout)
	case *list:
		for _, r := range rows {
			fmt.Fprintf(stdout, "%-9s %-20s %s\n", r.table, r.name, r.lines[0].title)
		}
		return nil
	}
	return compare(ctx, p, rows, *jsonPath, stdout)
}

func compare(ctx context.Context, p plan, rows []row, jsonPath string, stdout io.Writer) error {
	res := newResults(p)
	fmt.Fprintf(stdout, "%s\n%s\n\n", res.describe(), ratioNote)
	for _, r := range rows {
		row := p.run(ctx, r)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		row.writeText(stdout)
		res.Rows = append(res.Rows, row)
		// Saving each time finds a bad path early, and keeps what an
		// interrupted run had measured.
		if jsonPath != "" {
			if err := res.save(jsonPath); err != nil {
				return err
			}
		}
	}
	fmt.Fprintf(stdout, "\n%s\n%s\n", res.stateTable(), res.summary())
	if res.failed() {
		return errors.New("some measurements failed")
	}
	return nil
}

// render prints the tables, or puts them in the page if there is one, and
// draws the chart.
func render(jsonPath, pagePath, svgPath string, stdout io.Writer) error {
	res, err := loadResults(jsonPath)
	if err != nil {
		return err
	}
	if pagePath == "" {
		for _, b := range res.blocks() {
			fmt.Fprintln(stdout, b)
		}
	} else if err := rewritePage(pagePath, res.blocks()); err != nil {
		return err
	}
	svg, err := res.chart()
	if err != nil {
		return err
	}
	return os.WriteFile(svgPath, svg, 0o644)
}

func rewritePage(path string, blocks []block) error {
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page := string(old)
	for _, b := range blocks {
		if page, err = b.replaceIn(page); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return os.WriteFile(path, []byte(page), 0o644)
}
