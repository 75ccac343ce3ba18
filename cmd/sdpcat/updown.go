package main

import (
	"fmt"
	"os"

	"github.com/sdpnet/sdpnet/internal/status"
)

const upDownHelp = `Usage: sdpcat down [flags] [PID|NAME]
       sdpcat up [flags] [PID|NAME]

down puts the streams of a running program on TCP, with no byte lost, and keeps
them and its later ones there. up lets them move again. One end is enough.
A program obeys root and its own user. Direct connections (the networks shm,
rdma and sdp) have no TCP to go to, and stay as they are.

Examples:
  sdpcat down 4242
  sdpcat down -p 6379       that port, in every program: tcpdump now sees it
  sdpcat up -all
`

func runDown(args []string) error { return runOrder(true, args) }
func runUp(args []string) error   { return runOrder(false, args) }

func runOrder(down bool, args []string) error {
	fs := newFlagSet(upDownHelp)
	var (
		whom = fs.processFlags()
		what = fs.streamFlags()
		all  = fs.Bool("all", false, "choose every stream of every process")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if len(operands) == 1 && *whom.process == "" {
		*whom.process, operands = operands[0], nil
	}
	switch chosen := *whom.process != "" || *what != (streamFlags{}); {
	case len(operands) > 0:
		return usagef("name one process")
	case chosen == *all:
		return usagef("choose with a PID, a name, -p or -net, or else with -all")
	}
	processes, err := whom.ask(status.Query{Order: &status.Order{Down: down, Port: what.port, Transport: what.transport}})
	if err != nil {
		return err
	}
	if len(processes) == 0 && *whom.process != "" {
		return fmt.Errorf("%s did not answer: it may be gone, be another user's, or have no listener or connection of sdpnet", *whom.process)
	} else if len(processes) == 0 {
		logf("no process uses sdpnet")
	}
	for _, p := range processes {
		writeHeading(os.Stdout, p.Identity)
		writeWrapped(os.Stdout, "  ", describeOutcome(p, down))
		if p.Outcome == nil {
			err = errReported
		}
	}
	return err
}

func describeOutcome(p status.Process, down bool) string {
	switch {
	case p.State == status.Stopped:
		return "it has not been told"
	case p.State == status.Silent:
		return "it may yet obey"
	case p.Outcome == nil:
		return "its sdpnet is too old to be told"
	case !down:
		return count(p.Outcome.Streams, "stream") + " may leave TCP"
	case p.Outcome.Direct > 0:
		return count(p.Outcome.Streams, "stream") + " put on TCP, but not " + count(p.Outcome.Direct, "direct connection")
	}
	return count(p.Outcome.Streams, "stream") + " put on TCP"
}

func count[N int | uint64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// describeOrder returns the command that gives o.
func describeOrder(o status.Order) string {
	text := "sdpcat up"
	if o.Down {
		text = "sdpcat down"
	}
	if o.Port != 0 {
		text += fmt.Sprint(" -p ", o.Port)
	}
	if o.Transport != "" {
		text += " -net " + o.Transport
	}
	return text
}
