// Bench compares sdpnet over RDMA with rsockets and bare verbs, between two
// processes on one host. scripts/bench-rxe runs it in a guest.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

var (
	host   = flag.String("addr", "192.0.2.1", "an RDMA adapter's `address`")
	rounds = flag.Int("rounds", 5, "how often to measure each row")
	span   = flag.Duration("time", time.Second, "how long each of our measurements runs")
	scale  = flag.Int("scale", 1, "multiplies the iterations of the other programs, for a real card")
	only   = flag.String("rows", "", "measure only the rows that match this `pattern`")
	counts = flag.Bool("counts", true, "also count the work for each message")
)

// A row is one thing to measure: µs for a round trip, or else a rate.
type row struct {
	name, unit string
	measure    func() (float64, error)
}

func rows() []row {
	return []row{
		{"ping-pong sdpnet", "µs", pingPong.measure},
		{"ping-pong anchored", "µs", pingPong.anchored().measure},
		{"ping-pong rstream", "µs", rstreamLatency},
		{"ping-pong ib_send_lat", "µs", verbsLatency},
		{"64KiB sdpnet", "MB/s", bulk.measure},
		{"64KiB anchored", "MB/s", bulk.anchored().measure},
		{"64KiB rstream", "MB/s", rstreamRate},
		{"64KiB ib_send_bw", "MB/s", verbsRate},
		{"64B NoDelay off", "writes/s", coalesced.measure},
		{"64B default", "writes/s", trickle.measure},
	}
}

var ratios = []struct{ ours, theirs, target string }{
	{"ping-pong sdpnet", "ping-pong rstream", "at most 1.5"},
	{"ping-pong sdpnet", "ping-pong ib_send_lat", ""},
	{"64KiB sdpnet", "64KiB rstream", "at least 1"},
	{"64KiB sdpnet", "64KiB ib_send_bw", "at least 0.85"},
	{"ping-pong anchored", "ping-pong sdpnet", "at most 1.05"},
	{"64KiB anchored", "64KiB sdpnet", "at least 0.95"},
	{"64B default", "64B NoDelay off", ""},
}

func main() {
	bench.RunIfPeer(job.do)
	flag.Parse()
	err := compare()
	if err == nil && *counts {
		err = countWork()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func compare() error {
	pattern, err := regexp.Compile(*only)
	if err != nil {
		return err
	}
	chosen := slices.DeleteFunc(rows(), func(r row) bool { return !pattern.MatchString(r.name) })
	if len(chosen) == 0 {
		return errors.New("no row matches")
	}
	if *rounds < 1 {
		return nil
	}
	results := map[string][]float64{}
	for range *rounds {
		for _, r := range chosen {
			v, err := r.measure()
			if err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
			results[r.name] = append(results[r.name], v)
		}
	}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "row\tmedian\tleast\tmost\t")
	for _, r := range chosen {
		v := results[r.name]
		fmt.Fprintf(w, "%s\t%.1f\t%.1f\t%.1f\t%s\n", r.name, bench.Median(v), slices.Min(v), slices.Max(v), r.unit)
	}
	fmt.Fprintln(w, "\nratio within each round\tmedian\tleast\tmost\ttarget")
	for _, r := range ratios {
		var v []float64
		for i := range min(len(results[r.ours]), len(results[r.theirs])) {
			v = append(v, results[r.ours][i]/results[r.theirs][i])
		}
		if len(v) > 0 {
			fmt.Fprintf(w, "%s / %s\t%.2f\t%.2f\t%.2f\t%s\n", r.ours, r.theirs, bench.Median(v), slices.Min(v), slices.Max(v), r.target)
		}
	}
	return w.Flush()
}
