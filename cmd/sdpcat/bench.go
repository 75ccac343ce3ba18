package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const benchHelp = `Usage:
  sdpcat bench [flags]               between two processes on this host
  sdpcat bench -l [HOST] PORT        serve another host's benchmark
  sdpcat bench [flags] HOST PORT     between this host and that server

Measures round-trip time, message rate and bandwidth on each transport that
works, beside TCP. The transports take turns in several rounds, and the figures
are medians over the rounds.

Examples:
  sdpcat bench
  sdpcat bench -l 9000                  on 10.0.0.2
  sdpcat bench -json 10.0.0.2 9000      on another host
`

const (
	smallMessage = 64
	largeMessage = 64 << 10
	benchRounds  = 5

	// maxSlice is the longest that one measurement runs. It leaves a slow link
	// time to drain within the server's benchLifetime.
	maxSlice = 10 * time.Second
)

func runBench(args []string) error {
	if os.Getenv(benchPeerVar) != "" {
		return runBenchPeer()
	}
	fs := newFlagSet(benchHelp)
	var (
		listen = fs.Bool("l", false, "serve benchmarks until interrupted")
		asJSON = fs.Bool("json", false, "print the results as JSON")
		total  = fs.seconds("time", 9*time.Second, "measure for about `SECONDS` in all")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if *total == 0 {
		return usagef("-time must be above zero")
	}
	var (
		report = benchReport{SmallMessage: smallMessage, LargeMessage: largeMessage, Rounds: benchRounds, Skipped: []skip{}}
		routes []route
	)
	if *listen || len(operands) > 0 {
		address, err := network("tcp").address(operands, *listen)
		if err != nil {
			return err
		}
		if *listen {
			return serveBench(address)
		}
		report.Server = address
		routes = []route{{Name: "shm", Address: address}, {Name: "rdma", Address: address}, {Name: "tcp", Address: address}}
	} else {
		var stop func()
		if routes, stop, err = startBenchPeer(); err != nil {
			return err
		}
		defer stop()
	}

	if err := report.measure(routes, *total); err != nil {
		return err
	}
	if *asJSON {
		return printJSON(report)
	}
	return report.write(os.Stdout)
}

type benchReport struct {
	Server       string        `json:"server,omitempty"`
	SmallMessage int           `json:"small_message_bytes"`
	LargeMessage int           `json:"large_message_bytes"`
	Rounds       int           `json:"rounds"`
	Results      []benchResult `json:"results"`
	Skipped      []skip        `json:"skipped"`
}

type benchResult struct {
	Transport string `json:"transport"`
	Median    figure `json:"round_trip_median_ns"`
	P99       figure `json:"round_trip_p99_ns"`
	Rate      figure `json:"messages_per_second"`
	Bandwidth figure `json:"bytes_per_second"`

	route route
}

type figure struct {
	Value      float64 `json:"value"`
	AgainstTCP float64 `json:"against_tcp,omitempty"` // above 1 when better

	rounds []float64
}

type skip struct {
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

func (r *benchResult) figures() [4]*figure {
	return [...]*figure{&r.Median, &r.P99, &r.Rate, &r.Bandwidth}
}

// figureUnits goes with figures.
var figureUnits = [4]bench.Unit{bench.Nanoseconds, bench.Nanoseconds, bench.PerSecond, bench.BytesPerSecond}

var benchWorkloads = []struct {
	name string
	run  func(context.Context, *benchResult, time.Duration) error
}{
	{"round trips", func(ctx context.Context, r *benchResult, d time.Duration) error {
		h, err := bench.RoundTrips(ctx, r.route.dial, smallMessage, d)
		if err == nil {
			r.Median.rounds = append(r.Median.rounds, float64(h.Quantile(0.5)))
			r.P99.rounds = append(r.P99.rounds, float64(h.Quantile(0.99)))
		}
		return err
	}},
	{"message rate", func(ctx context.Context, r *benchResult, d time.Duration) error {
		rate, err := bench.Stream(ctx, r.route.dial, smallMessage, d)
		r.Rate.rounds = append(r.Rate.rounds, rate)
		return err
	}},
	{"bandwidth", func(ctx context.Context, r *benchResult, d time.Duration) error {
		rate, err := bench.Stream(ctx, r.route.dial, largeMessage, d)
		r.Bandwidth.rounds = append(r.Bandwidth.rounds, rate*largeMessage)
		return err
	}},
}

func (b *benchReport) measure(routes []route, total time.Duration) error {
	status := newStatusLine()
	defer status.clear()
	var reasons []string
	for _, r := range routes {
		status.show("trying " + r.Name)
		if err := r.try(tryTimeout); err != nil {
			why := diagnose(err).about(r.Address).String()
			b.Skipped = append(b.Skipped, skip{r.Name, why})
			reasons = append(reasons, r.Name+": "+why)
		} else {
			b.Results = append(b.Results, benchResult{Transport: r.Name, route: r})
		}
	}
	if len(b.Results) == 0 {
		return errors.New("no transport reaches a benchmark server (sdpcat bench -l)\n  " + strings.Join(reasons, "\n  "))
	}

	steps := b.Rounds * len(benchWorkloads) * len(b.Results)
	slice, step := min(total/time.Duration(steps), maxSlice), 0
	for round := range b.Rounds {
		for _, w := range benchWorkloads {
			for i := range b.Results {
				r := &b.Results[(i+round)%len(b.Results)]
				status.show(fmt.Sprintf("%3d%%  %s over %s", 100*step/steps, w.name, r.Transport))
				step++
				ctx, cancel := context.WithTimeout(context.Background(), benchLifetime)
				err := w.run(ctx, r, slice)
				cancel()
				if err != nil {
					return fmt.Errorf("%s over %s: %w", w.name, r.Transport, err)
				}
			}
		}
	}

	tcp := slices.IndexFunc(b.Results, func(r benchResult) bool { return r.Transport == "tcp" })
	for i := range b.Results {
		for k, f := range b.Results[i].figures() {
			f.Value = bench.Median(f.rounds)
			if tcp >= 0 {
				// Zero, on an error, is no ratio.
				f.AgainstTCP, _ = figureUnits[k].Speedup(f.rounds, b.Results[tcp].figures()[k].rounds)
			}
		}
	}
	return nil
}

func (b *benchReport) write(w io.Writer) error {
	where := "Between two processes on this host"
	if b.Server != "" {
		where = "To " + b.Server
	}
	fmt.Fprintf(w, "%s; medians of %d rounds. In brackets: times better than TCP.\n\n", where, b.Rounds)
	t := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	fmt.Fprintf(t, "\t%[1]d B round trip\tits p99\t%[1]d B writes\t%[2]d KiB writes\n", b.SmallMessage, b.LargeMessage>>10)
	for _, r := range b.Results {
		fmt.Fprint(t, r.Transport)
		for k, f := range r.figures() {
			fmt.Fprint(t, "\t", figureUnits[k].Format(f.Value))
			if f.AgainstTCP > 0 && r.Transport != "tcp" {
				fmt.Fprintf(t, " (%s)", bench.FormatRatio(f.AgainstTCP))
			}
		}
		fmt.Fprintln(t)
	}
	for i, s := range b.Skipped {
		if i == 0 {
			fmt.Fprintln(t)
		}
		fmt.Fprintf(t, "%s was not measured: %s\n", s.Transport, s.Reason)
	}
	return t.Flush()
}
