package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/inspect"
)

const lsHelp = `Usage: sdpcat ls [flags]

Lists the listeners, and the shared-memory and RDMA connections, of running
programs that use sdpnet in this network namespace. Root sees every process,
and others see their own. For connections that fell back to TCP, use ss.

Examples:
  sdpcat ls
  sdpcat ls -json | jq '.[].conns[]?'
`

const lsTimeout = 5 * time.Second

func runLs(args []string) error {
	fs := newFlagSet(lsHelp)
	asJSON := fs.Bool("json", false, "print the list as JSON, with every counter")
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if len(operands) > 0 {
		return usagef("ls takes no operands")
	}
	ctx, cancel := context.WithTimeout(context.Background(), lsTimeout)
	defer cancel()
	processes, err := inspect.List(ctx)
	if err != nil {
		return err
	}
	slices.SortFunc(processes, func(a, b inspect.Process) int { return a.PID - b.PID })
	if *asJSON {
		return printJSON(append([]inspect.Process{}, processes...))
	}
	return writeProcesses(os.Stdout, processes)
}

func writeProcesses(w io.Writer, processes []inspect.Process) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(t, "PID\tUID\tCOMMAND\tSTATE\tTRANSPORT\tLOCAL\tREMOTE\tQUEUED\tSENT\tRECEIVED\tSTALLS\tWAKEUPS\tMEMORY")
	size := func(n uint64) string { return bench.Bytes.Format(float64(n)) }
	for _, p := range processes {
		who := fmt.Sprintf("%d\t%d\t%s", p.PID, p.UID, printable(p.Command))
		for _, l := range p.Listeners {
			fmt.Fprintf(t, "%s\tlisten\t%s\t%s\t-\t%d\t-\t-\t-\t-\t-\n",
				who, printable(strings.Join(l.Transports, ",")), printable(l.Addr), l.Queued)
		}
		for _, c := range p.Conns {
			fmt.Fprintf(t, "%s\topen\t%s\t%s\t%s\t-\t%s\t%s\t%d\t%d\t%s\n",
				who, printable(c.Transport), printable(c.Local), printable(c.Remote),
				size(c.Counters.BytesSent), size(c.Counters.BytesReceived), c.Counters.CreditStalls, c.Counters.Wakeups, size(uint64(c.Counters.MemoryHeld)))
		}
	}
	return t.Flush()
}
