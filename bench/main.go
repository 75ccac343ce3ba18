// Bench measures sdpnet against its baselines, and prints Go's benchmark format.
// scripts/bench runs it, from the root of the repository. docs/performance.md has
// the method.
package main

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"maps"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const usage = `Usage: bench COMMAND [flags]
  build  builds the programs that the rows need
  run    measures the rows. The results go to standard output, and their tables to standard error
  serve  runs the servers for "run -remote" on another host, with the same flags, until its input ends
  list   prints the names of the rows
  docs   rewrites the tables and charts in docs from bench/results
`

var (
	suite    = flag.String("suite", "shm", "shm, steady, programs, sdprun, rdma, zerocopy or hosts")
	pattern  = flag.String("run", "", "only the rows whose names match this `pattern`")
	onlyWays = flag.String("ways", "", "only this comma `list` of ways, such as net,lib,sdpgo")
	releases = flag.String("release", "", "also measure the library of each of this comma `list` of commits")
	rounds   = flag.Int("rounds", 5, "how often to measure each row in each way")
	span     = flag.Duration("time", 150*time.Millisecond, "the length of a measurement; some rows stretch it")
	profiles = flag.String("cpuprofile", "", "the `folder` for CPU profiles of each row's last client and server")
	host     = flag.String("addr", "127.0.0.1", "the servers' `address`; any but loopback must be an RDMA adapter's")
	port     = flag.Int("port", 20000, "the first of the servers' ports")
	remote   = flag.Bool("remote", false, "the servers are those of bench serve, at -addr")
	slow     = flag.Int("slow", 1, "multiplies timeouts; above 1 the results are marked as emulated")
	binDir   = flag.String("bin", "bench/bin", "the `folder` for the programs")
)

func main() {
	log.SetFlags(0)
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flag.PrintDefaults()
	}
	if len(os.Args) < 2 || flag.CommandLine.Parse(os.Args[2:]) != nil || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := do(os.Args[1], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func do(command string, out io.Writer) error {
	rows, err := pick()
	if err != nil {
		return err
	}
	switch cells := slices.Concat(rows...); command {
	case "build":
		return buildAll(cells)
	case "run":
		return run(rows, out)
	case "serve":
		return serve(cells)
	case "list":
		for _, row := range rows {
			fmt.Fprintln(out, row[0].name)
		}
		return nil
	case "docs":
		return writeDocs("bench/results", "docs")
	}
	return fmt.Errorf("unknown command %q; -h lists them", command)
}

// pick returns the cells of each row that the flags ask for.
func pick() (rows [][]cell, err error) {
	wanted, err := regexp.Compile(*pattern)
	if err != nil {
		return nil, err
	}
	next := *port
	for _, t := range tables {
		for _, r := range t.rows {
			var cells []cell
			for _, l := range r.allLines() {
				for _, w := range append([]way{l.against}, r.subjects(l)...) {
					chosen := *onlyWays == "" || slices.Contains(strings.Split(*onlyWays+","+*releases, ","), w.name)
					if chosen && !slices.ContainsFunc(cells, func(c cell) bool { return c.way.name == w.name }) {
						cells, next = append(cells, cell{r, t, w, next}), next+portsEach
					}
				}
			}
			if t.suite == *suite && wanted.MatchString(r.name) && len(cells) > 0 {
				rows = append(rows, cells)
			}
		}
	}
	if len(rows) == 0 {
		return nil, fmt.Errorf("no row of the suite %q matches", *suite)
	}
	return rows, nil
}

// run lets the ways of a row take turns, because the speed of a machine drifts.
// A measurement that fails does not stop the others.
func run(rows [][]cell, out io.Writer) error {
	var (
		all      bytes.Buffer
		failures error
	)
	out = io.MultiWriter(out, &all)
	if *profiles != "" {
		if err := os.MkdirAll(*profiles, 0o777); err != nil {
			return err
		}
	}
	describeMachine(out)
	for _, cells := range rows {
		for round := range *rounds {
			for turn := range cells {
				if c := cells[(round+turn)%len(cells)]; round == 0 || c.once == 0 {
					if err := record(out, c); err != nil {
						failures = errors.Join(failures, fmt.Errorf("%v: %w", c, err))
					}
				}
			}
		}
	}
	r, err := readResults(&all)
	for _, t := range tables {
		fmt.Fprint(os.Stderr, r.table(t))
	}
	return errors.Join(failures, err)
}

// record measures c, and prints its line.
func record(out io.Writer, c cell) error {
	before := coreDistance()
	ops, got, err := c.measure()
	if err != nil {
		return err
	}
	if after := coreDistance(); before > 0 && max(before, after) < farFactor*min(before, after) {
		got["cores-ns"] = (before + after) / 2
	}
	fmt.Fprintf(out, "Benchmark%v\t%d\t%.6g ns/op", c, ops, got["ns/op"])
	delete(got, "ns/op")
	for _, unit := range slices.Sorted(maps.Keys(got)) {
		fmt.Fprintf(out, "\t%.4g %s", got[unit], unit)
	}
	_, err = fmt.Fprintln(out)
	return err
}

func overRDMA() bool {
	addr, err := netip.ParseAddr(*host)
	return err != nil || !addr.IsLoopback()
}

// describeMachine prints the configuration lines of the benchmark format.
func describeMachine(out io.Writer) {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only for a bad pointer
	processors, _ := os.ReadFile("/proc/cpuinfo")
	model := regexp.MustCompile(`model name\s*: (.*)|$`).FindSubmatch(processors)[1]
	path := "shared memory"
	if overRDMA() {
		path = "RDMA"
	}
	if *slow > 1 {
		path += ", **emulated**"
	}
	fmt.Fprintf(out, "path: %s\ncpu: %s, %d cores\nkernel: %s\ngo: %s\ndate: %s\ntime: %v\n", path, cmp.Or(string(model), runtime.GOARCH),
		runtime.NumCPU(), unix.ByteSliceToString(system.Release[:]), runtime.Version(), time.Now().Format(time.DateOnly), *span)
}
