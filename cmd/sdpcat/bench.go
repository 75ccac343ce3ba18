package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const benchHelp = `Usage:
  sdpcat bench [flags]               between two processes on this host
  sdpcat bench -l [HOST] PORT        serve another host's benchmark
  sdpcat bench [flags] HOST PORT     between this host and that server

Measures round trips, one-way writes, dials and the CPU time of each, on every
transport that works, beside TCP. The transports take turns in several rounds,
and the figures are medians over the rounds.

Examples:
  sdpcat bench
  sdpcat bench -P 8 -size 16K -net shm
  sdpcat bench -l 9000                  on 10.0.0.2
  sdpcat bench -json 10.0.0.2 9000      on another host
`

const (
	smallMessage = 64
	largeMessage = 64 << 10
	benchRounds  = 5

	// maxParallel bounds -P on one host.
	maxParallel = 1024

	// maxSlice is the longest that one measurement runs. It leaves a slow link
	// time to drain within the server's benchLifetime.
	maxSlice = 10 * time.Second
)

func runBench(args []string) error {
	bench.RunIfPeer(runBenchPeer)
	fs := newFlagSet(benchHelp)
	var (
		listen   = fs.Bool("l", false, "serve benchmarks until interrupted")
		host     = fs.String("c", "", "another way to give the server's `HOST`")
		port     = fs.String("p", "", "another way to give the `PORT`")
		asJSON   = fs.Bool("json", false, "print the results as JSON")
		total    = fs.seconds("time", 9*time.Second, "measure for about `SECONDS` in all")
		parallel = fs.Int("P", 1, "use `N` connections at once")
		reverse  = fs.Bool("R", false, "let the server do the one-way writes")
		size     = fs.bytes("size", bench.MaxSize, "use messages of `BYTES` throughout, such as 100 or 16K")
		only     = fs.String("net", "", "measure only this comma `LIST` of shm, rdma, tcp and unix")
	)
	fs.alias("s", "l")
	fs.alias("t", "time")
	fs.alias("J", "json")
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if *host != "" {
		operands = slices.Insert(operands, 0, *host)
	}
	if *port != "" {
		operands = append(operands, *port)
	}
	remote := *listen || len(operands) > 0
	names, mostParallel := []string{"shm", "rdma", "unix", "tcp"}, maxParallel
	if remote {
		// The server may not have seen the end of one workload's connections
		// when the next one's arrive.
		names, mostParallel = []string{"shm", "rdma", "tcp"}, benchMaxConns/2
	}
	if *only != "" {
		wanted := strings.Split(*only, ",")
		if slices.ContainsFunc(wanted, func(name string) bool { return !slices.Contains(names, name) }) {
			return usagef("-net takes a comma list of %v", names)
		}
		names = wanted
	}
	switch {
	case *total == 0:
		return usagef("-time must be above zero")
	case *parallel < 1 || *parallel > mostParallel:
		return usagef("-P must be from 1 to %d", mostParallel)
	}

	report := benchReport{
		SmallMessage: cmp.Or(*size, smallMessage), LargeMessage: cmp.Or(*size, largeMessage),
		Parallel: *parallel, Reverse: *reverse, Rounds: benchRounds, Skipped: []skip{},
		pids: []int{os.Getpid()},
	}
	var routes []route
	if remote {
		if report.Server, err = network("tcp").address(operands, *listen); err != nil {
			return err
		}
		if *listen {
			return serveBench(report.Server)
		}
		for _, name := range names {
			routes = append(routes, route{Name: name, Address: report.Server})
		}
	} else {
		peer, err := bench.StartJob(context.Background(), struct{}{}, "bench")
		if err == nil {
			err = peer.Receive(&routes)
		}
		if err != nil {
			return fmt.Errorf("starting the second process: %w", err)
		}
		defer func() { _ = peer.Stop() }() // its failure has failed a measurement
		report.pids = append(report.pids, peer.PID())
		routes = slices.DeleteFunc(routes, func(r route) bool { return !slices.Contains(names, r.Name) })
	}

	if err := report.measure(routes, *total); err != nil {
		return err
	}
	if *asJSON {
		return printJSON(report)
	}
	return report.write(os.Stdout)
}

// A benchWorkload is one thing that is measured on each transport.
type benchWorkload struct {
	name string
	size int
	run  func(bench.Load, context.Context) (bench.Result, error)

	// record keeps a round's figures. cpu is the nanoseconds for each operation.
	record func(r *benchResult, got bench.Result, cpu float64)
}

func (b *benchReport) workloads() []benchWorkload {
	oneWay := bench.Load.Upload
	if b.Reverse {
		oneWay = bench.Load.Download
	}
	roundTrips := func(l bench.Load, ctx context.Context) (bench.Result, error) { return l.RoundTrips(ctx, nil) }
	writes := func(size int) benchWorkload {
		return benchWorkload{sizeName(size) + " writes", size, oneWay, func(r *benchResult, got bench.Result, cpu float64) {
			if size == b.SmallMessage {
				r.Rate.add(got.PerSecond())
				r.SmallCPU.add(cpu)
			}
			if size == b.LargeMessage {
				r.Bandwidth.add(got.PerSecond() * float64(size))
				r.LargeCPU.add(cpu)
			}
		}}
	}
	all := []benchWorkload{
		{"round trips", b.SmallMessage, roundTrips, func(r *benchResult, got bench.Result, cpu float64) {
			r.Median.add(float64(got.Times.Quantile(0.5)))
			r.P99.add(float64(got.Times.Quantile(0.99)))
			r.TripCPU.add(cpu)
		}},
		{"dials", b.SmallMessage, bench.Load.Churn, func(r *benchResult, got bench.Result, cpu float64) {
			r.Dials.add(got.PerSecond())
			r.DialCPU.add(cpu)
		}},
		writes(b.SmallMessage),
	}
	if b.LargeMessage != b.SmallMessage {
		all = append(all, writes(b.LargeMessage))
	}
	return all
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

	workloads := b.workloads()
	steps := b.Rounds * len(workloads) * len(b.Results)
	slice, step := min(total/time.Duration(steps), maxSlice), 0
	for round := range b.Rounds {
		for _, w := range workloads {
			for i := range b.Results {
				r := &b.Results[(i+round)%len(b.Results)]
				status.show(fmt.Sprintf("%3d%%  %s over %s", 100*step/steps, w.name, r.Transport))
				step++
				if err := b.measureOnce(w, r, slice); err != nil {
					return fmt.Errorf("%s over %s: %w", w.name, r.Transport, err)
				}
			}
		}
	}
	b.summarize()
	return nil
}

func (b *benchReport) measureOnce(w benchWorkload, r *benchResult, d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), benchLifetime)
	defer cancel()
	var cpu time.Duration
	got, err := w.run(bench.Load{Dial: r.route.dial, Conns: b.Parallel, Size: w.size, Window: bench.Window{
		Length: d,
		Opened: func() { cpu = b.cpuTime() },
		Closed: func() { cpu = b.cpuTime() - cpu },
	}}, ctx)
	if err == nil {
		w.record(r, got, float64(cpu)/float64(got.Ops))
	}
	return err
}

// cpuTime is that of the processes on this host, or zero off Linux.
func (b *benchReport) cpuTime() (sum time.Duration) {
	for _, pid := range b.pids {
		used, _ := bench.CPUTime(pid)
		sum += used
	}
	return sum
}
