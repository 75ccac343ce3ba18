package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

const netcatHelp = `Usage:
  sdpcat [flags] HOST PORT          connect (HOST:PORT works too)
  sdpcat -l [flags] [HOST] PORT     listen for one connection
  sdpcat bench [...]                compare the transports, here or between hosts
  sdpcat doctor [HOST PORT]         check what works, and how to cure what does not
  sdpcat devices                    list RDMA adapters
  sdpcat ls                         list listeners and connections of running programs
  sdpcat proxy LISTEN TARGET        forward connections for other programs

sdpcat copies standard input to a connection, and the connection to standard
output, over shared memory, RDMA or TCP. The end of input half-closes. It exits
when both directions have ended: with 0 after a clean end, 1 after a reset or
failure, and 2 on bad usage. Each subcommand has its own -h.

Examples:
  sdpcat -l 9000 >copy </dev/null       receive a file
  sdpcat -v localhost 9000 <file        send it, and say which transport is used
  sdpcat -net rdma 10.0.0.2 9000        insist on RDMA, or learn why not
  sdpcat -zv -w 2 db 5432               test whether a port is open
`

func runNetcat(args []string) error {
	fs := newFlagSet(netcatHelp)
	var (
		listen      = fs.Bool("l", false, "listen instead of connecting")
		keep        = fs.Bool("k", false, "with -l, serve one connection after another")
		port        = fs.String("p", "", "with -l, another way to give the `PORT`")
		verbose     = fs.Bool("v", false, "report addresses and the transport on standard error")
		probe       = fs.Bool("z", false, "connect, send nothing, and close")
		detach      = fs.Bool("d", false, "do not read standard input")
		timeout     = fs.seconds("w", 0, "fail if connecting takes `SECONDS`, or nothing moves for that long")
		nw          = fs.network("net", "`NETWORK`: tcp, tcp4 or tcp6 for the fastest that works; sdp, shm or rdma to insist; unix")
		showVersion = fs.Bool("version", false, "print the version")
	)
	fs.Bool("N", false, "half-close at the end of input, as is done anyway")
	operands, err := fs.parse(args)
	switch {
	case err != nil:
		return err
	case *showVersion:
		fmt.Println(version())
		return nil
	case !*listen && (*keep || *port != ""):
		return usagef("-k and -p need -l")
	case *listen && *probe:
		return usagef("-z and -l do not go together")
	case *port != "":
		operands = append(operands, *port)
	}
	address, err := nw.address(operands, *listen)
	if err != nil {
		return err
	}

	// Dying of a broken output would show the peer a clean end.
	signal.Ignore(syscall.SIGPIPE)
	r := relay{output: os.Stdout, idle: *timeout, shared: *keep}
	if !*detach {
		r.input = newInput(os.Stdin)
	}
	if *listen {
		return listenAndRelay(*nw, address, &r, *verbose)
	}
	c, err := nw.dial(context.Background(), address, *timeout)
	if err != nil {
		return err
	}
	if *verbose {
		announce("connected to", c)
	}
	if *probe {
		return c.Close()
	}
	return r.run(c)
}

func listenAndRelay(nw network, address string, r *relay, verbose bool) error {
	l, err := nw.listen(address)
	if err != nil {
		return err
	}
	defer l.Close()
	if verbose {
		logf("listening on %v", l.Addr())
	}
	for {
		c, err := accept(l)
		if err != nil {
			return err
		}
		if !r.shared {
			l.Close()
		}
		if verbose {
			announce("connection from", c)
		}
		err = r.run(c)
		if !r.shared || isLocal(err) {
			return err
		}
		if err != nil {
			logf("%v", err)
		}
	}
}
