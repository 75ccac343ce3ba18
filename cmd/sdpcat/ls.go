package main

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
)

const lsHelp = `Usage: sdpcat ls [flags]

Lists the listeners and connections of running programs that use sdpnet, and
where each stream is now. Root sees every process in every network namespace,
and others see their own in this one. For plain TCP connections, use ss.

Examples:
  sdpcat ls
  sdpcat ls -v -p 6379
  sdpcat ls -json | jq '.[].conns[]'
`

func runLs(args []string) error {
	fs := newFlagSet(lsHelp)
	var (
		whom    = fs.processFlags()
		asJSON  = fs.Bool("json", false, "print the list as JSON, with every counter")
		verbose = fs.Bool("v", false, "add each stream's moves and counters, and why a listener lacks a transport")
		what    = fs.streamFlags()
	)
	operands, err := fs.parse(args)
	switch {
	case err != nil:
		return err
	case len(operands) > 0:
		return usagef("ls takes no operands")
	}
	processes, err := whom.ask(status.Query{})
	if err != nil {
		return err
	}
	processes = narrow(processes, int(what.port), what.transport)
	addAdapters(processes)
	if *asJSON {
		return printJSON(processes)
	}
	return writeProcesses(os.Stdout, processes, *verbose)
}

// narrow keeps what has the port and the transport, where those are set. A
// process stays if it is held down, or if it did not answer and so may have them.
func narrow(processes []status.Process, port int, transport string) []status.Process {
	wanted := func(addrs, transports []string) bool {
		hasPort := func(addr string) bool { return strings.HasSuffix(addr, ":"+strconv.Itoa(port)) }
		return (port == 0 || slices.ContainsFunc(addrs, hasPort)) && (transport == "" || slices.Contains(transports, transport))
	}
	for i := range processes {
		p := &processes[i]
		p.Listeners = slices.DeleteFunc(p.Listeners, func(l status.Listener) bool { return !wanted([]string{l.Addr}, l.Transports) })
		p.Conns = slices.DeleteFunc(p.Conns, func(c status.Conn) bool {
			return !wanted([]string{c.Local, c.Remote}, []string{c.Sending.String(), c.Receiving.String()})
		})
	}
	return slices.DeleteFunc(processes, func(p status.Process) bool {
		return len(p.Listeners)+len(p.Conns)+len(p.Orders) == 0 && p.State == ""
	})
}

// addAdapters names the adapters of direct connections in this namespace, which
// follow from their local addresses.
func addAdapters(processes []status.Process) {
	names := map[netip.Addr]string{}
	for _, p := range processes {
		for i, c := range p.Conns {
			local, err := netip.ParseAddrPort(c.Local)
			if err != nil || c.Sending != config.RDMA || c.Adapter != "" || p.Namespace != 0 {
				continue
			}
			if _, known := names[local.Addr()]; !known {
				a, _ := sdpnet.AdapterFor(local.Addr()) // the list is of use without it
				names[local.Addr()] = a.Name
			}
			p.Conns[i].Adapter = names[local.Addr()]
		}
	}
}

func writeProcesses(out io.Writer, processes []status.Process, verbose bool) error {
	w := bufio.NewWriter(out)
	note := func(format string, args ...any) { writeWrapped(w, "      ", fmt.Sprintf(format, args...)) }
	writeRow(w, "PATH", "LOCAL", "REMOTE", "UNREAD", "SENT", "READ")
	for _, p := range processes {
		writeHeading(w, p.Identity)
		writeOrders(w, p.Orders)
		for _, l := range p.Listeners {
			writeRow(w, "listen", l.Addr, strings.Join(l.Transports, ","), strconv.Itoa(l.Queued))
			for _, t := range slices.Sorted(maps.Keys(l.PassedOver)) {
				if verbose {
					note("no %s: %s", t, l.PassedOver[t].Cause)
				}
			}
		}
		for _, c := range p.Conns {
			writeRow(w, pathOf(c), c.Local, c.Remote, shortSize(uint64(c.Unread)), shortSize(c.Counters.BytesSent), shortSize(c.Counters.BytesReceived))
			if c.Why != "" {
				note("on tcp because %s", c.Why)
			}
			if !verbose {
				continue
			}
			for _, m := range c.Moves {
				note("%s moved to %s: %s", m.Time.Local().Format(time.DateTime), m.To, m.Cause)
			}
			note("stalls %d, wakeups %d, memory %s", c.Counters.CreditStalls, c.Counters.Wakeups, shortSize(uint64(c.Counters.MemoryHeld)))
		}
	}
	return w.Flush()
}

// pathOf says where a stream is now.
func pathOf(c status.Conn) string {
	path := c.Sending.String()
	switch {
	case c.Receiving != c.Sending:
		path += "/" + c.Receiving.String()
	case c.Sending != c.Transport:
		return path + ">" + c.Transport.String()
	}
	if c.Adapter != "" && strings.Contains(path, "rdma") {
		path += " " + c.Adapter
	}
	return path
}

// lsColumns has the width of each column. A negative one is flush left.
var lsColumns = [...]int{-14, -21, -21, 6, 5, 5}

// writeRow goes on in a new line after a cell that is too wide, such as an IPv6
// address, so that the columns stay in place.
func writeRow(w io.Writer, cells ...string) {
	line, at := " ", 1
	for i, cell := range cells {
		if len(line) > at {
			writeWrapped(w, "", line)
			line = strings.Repeat(" ", at)
		}
		line += fmt.Sprintf(" %*s", lsColumns[i], printable(cell))
		at += 1 + max(lsColumns[i], -lsColumns[i])
	}
	writeWrapped(w, "", strings.TrimRight(line, " "))
}

// shortSize writes a number of bytes in at most four characters.
func shortSize(n uint64) string {
	if n < 1000 {
		return strconv.FormatUint(n, 10)
	}
	v, prefixes := float64(n)/1000, "kMGTPE"
	for ; v >= 999.5; v /= 1000 {
		prefixes = prefixes[1:]
	}
	if v < 9.95 {
		return fmt.Sprintf("%.1f%c", v, prefixes[0])
	}
	return fmt.Sprintf("%.0f%c", v, prefixes[0])
}
