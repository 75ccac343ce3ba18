package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

const statsHelp = `Usage: sdpcat stats [flags]

Prints what sdpnet.ReadStats says in each running program, and above all how
many connections stayed on TCP or moved down to it, by cause. It sees the same
processes as ls. One that has only plain TCP connections answers only if it was
started with SDPNET_STATS=1.

Examples:
  sdpcat stats
  sdpcat stats -json | jq '.[].stats.stayed_on_tcp'
  sdpcat stats -prometheus
`

type processStats struct {
	status.Identity
	Orders []status.Order `json:"orders,omitempty"`
	Stats  *status.Stats  `json:"stats"` // nil if it did not say
}

func runStats(args []string) error {
	fs := newFlagSet(statsHelp)
	var (
		whom         = fs.processFlags()
		asJSON       = fs.Bool("json", false, "print the totals as JSON")
		asPrometheus = fs.Bool("prometheus", false, "print the totals in Prometheus's text format")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if len(operands) > 0 {
		return usagef("stats takes no operands")
	}
	if *asJSON && *asPrometheus {
		return usagef("choose -json or -prometheus")
	}
	processes, err := whom.ask(status.Query{OnlyStats: true})
	if err != nil {
		return err
	}
	if *asPrometheus {
		return writePrometheus(os.Stdout, processes)
	}
	all := []processStats{}
	for _, p := range processes {
		s := processStats{Identity: p.Identity, Orders: p.Orders}
		if p.State == "" {
			s.Stats = &p.Stats
		}
		all = append(all, s)
	}
	if *asJSON {
		return printJSON(all)
	}
	return writeStats(os.Stdout, all)
}

func writeStats(out io.Writer, all []processStats) error {
	w := bufio.NewWriter(out)
	line := func(name, format string, args ...any) {
		writeWrapped(w, fmt.Sprintf("  %-15s", name), fmt.Sprintf(format, args...))
	}
	size := func(n uint64) string { return bench.Bytes.Format(float64(n)) }
	causes := func(name string, counts map[string]uint64) {
		var total uint64
		for _, n := range counts {
			total += n
		}
		line(name, "%d", total)
		for _, cause := range slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
			return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
		}) {
			writeWrapped(w, fmt.Sprintf("%10d  ", counts[cause]), cause)
		}
	}
	for _, p := range all {
		writeHeading(w, p.Identity)
		writeOrders(w, p.Orders)
		s := p.Stats
		if s == nil {
			continue
		}
		line("listeners", "%d", s.Listeners)
		path := func(t config.Transport, conns string) {
			line("on "+t.String(), "%s sent, %s read%s", size(s.Paths[t].Sent), size(s.Paths[t].Received), conns)
		}
		line("connections", "%d open of %d", s.Conns, s.Opened)
		path(config.SHM, fmt.Sprintf(", by %s, %d there now", count(s.SHMOpened, "connection"), s.SHMConns))
		path(config.RDMA, fmt.Sprintf(", by %s, %d there now", count(s.RDMAOpened, "connection"), s.RDMAConns))
		path(config.TCP, "")
		line("memory", "%s held, %s pinned", size(uint64(s.Counters.MemoryHeld)), size(uint64(s.PinnedBytes)))
		line("moved up", "%d", s.MovedUp)
		causes("stayed on TCP", s.StayedOnTCP)
		causes("moved down", s.MovedDown)
	}
	return w.Flush()
}
