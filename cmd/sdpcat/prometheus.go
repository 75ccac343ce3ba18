package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

// An exposition gathers samples by metric, as Prometheus's text format wants them.
type exposition struct {
	families map[string]*strings.Builder
	process  string // the labels of the samples that are being added
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func label(name string, value any) string {
	return fmt.Sprintf(`,%s="%s"`, name, labelEscaper.Replace(strings.ToValidUTF8(fmt.Sprint(value), "?")))
}

// add takes an integer. A name that ends in _total is a counter's.
func (e *exposition) add(name, help, labels string, value any) {
	name = "sdpnet_" + name
	if e.families[name] == nil {
		kind := "gauge"
		if strings.HasSuffix(name, "_total") {
			kind = "counter"
		}
		e.families[name] = new(strings.Builder)
		fmt.Fprintf(e.families[name], "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, help, kind)
	}
	fmt.Fprintf(e.families[name], "%s{%s} %d\n", name, (e.process + labels)[1:], value)
}

func (e *exposition) addCauses(name, help string, counts map[string]uint64) {
	for _, cause := range slices.Sorted(maps.Keys(counts)) {
		e.add(name, help, label("cause", cause), counts[cause])
	}
}

func (e *exposition) addProcess(p status.Process) {
	const answeredHelp = "Whether the process answered."
	if p.State != "" {
		e.add("answered", answeredHelp, "", 0)
		return
	}
	s := &p.Stats
	e.add("answered", answeredHelp, "", 1)
	e.add("build_info", "The version of sdpnet in the process.", label("version", cmp.Or(p.Version, "unknown")), 1)
	e.add("standing_orders", "Commands of sdpcat down and up that still hold.", "", len(p.Orders))
	e.add("listeners", "Open listeners.", "", s.Listeners)
	for t, open := range []int{config.TCP: s.Conns - s.SHMConns - s.RDMAConns, config.SHM: s.SHMConns, config.RDMA: s.RDMAConns} {
		path := label("path", config.Transport(t))
		e.add("connections", "Open connections, other than plain ones, by the path that they are on.", path, open)
		e.add("sent_bytes_total", "Bytes written to those connections, by the path that they took.", path, s.Paths[t].Sent)
		e.add("received_bytes_total", "Bytes read from those connections, by the path that they took.", path, s.Paths[t].Received)
	}
	e.add("opened_total", "Connections, other than plain ones.", "", s.Opened)
	const usedHelp = "Connections that have used a fast path."
	e.add("fast_connections_total", usedHelp, label("path", config.SHM), s.SHMOpened)
	e.add("fast_connections_total", usedHelp, label("path", config.RDMA), s.RDMAOpened)
	e.add("fallbacks_total", "Dials that ended on a plain socket.", "", s.Fallbacks)
	e.add("moved_up_total", "Moves of streams from TCP.", "", s.MovedUp)
	e.addCauses("moved_down_total", "Moves of streams back to TCP.", s.MovedDown)
	e.addCauses("stayed_on_tcp_total", "Connections that stayed on TCP.", s.StayedOnTCP)
	e.add("credit_stalls_total", "Times that a Write waited for the peer.", "", s.Counters.CreditStalls)
	e.add("held_bytes", "Memory in link buffers and unread data.", "", s.Counters.MemoryHeld)
	e.add("pinned_bytes", "Memory that is registered with RDMA adapters.", "", s.PinnedBytes)
}

func writePrometheus(out io.Writer, processes []status.Process) error {
	e, seen := exposition{families: map[string]*strings.Builder{}}, map[string]int{}
	for _, p := range processes {
		e.process = label("command", p.Command) + label("pid", p.PID)
		seen[e.process]++
		if n := seen[e.process]; n > 1 { // every process of another PID namespace has the number 0
			e.process += label("namesake", n)
		}
		e.addProcess(p)
	}
	w := bufio.NewWriter(out)
	for _, name := range slices.Sorted(maps.Keys(e.families)) {
		fmt.Fprint(w, e.families[name])
	}
	return w.Flush()
}
