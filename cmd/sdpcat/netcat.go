package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const netcatHelp = `Usage:
  sdpcat [flags] HOST PORT          connect (HOST:PORT works too)
  sdpcat -l [flags] [HOST] PORT     listen for one connection
  sdpcat -z [flags] HOST PORTS...   test ports, or ranges such as 20-30
  sdpcat bench [...]                compare the transports, here or between hosts
  sdpcat doctor [HOST PORT]         check what works, and how to cure what does not
  sdpcat devices                    list RDMA adapters
  sdpcat ls                         list listeners and connections of running programs
  sdpcat stats                      print their totals, and why connections are on TCP
  sdpcat down PID                   put a program's streams on TCP, and keep them there
  sdpcat up PID                     undo that
  sdpcat proxy LISTEN TARGET        carry other programs' connections between hosts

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

// netcatFlags are the flags that say where to connect or listen.
type netcatFlags struct {
	listen, numeric, v4, v6, unix *bool
	source, port                  *string
	net                           *network
}

func runNetcat(args []string) error {
	fs := newFlagSet(netcatHelp)
	var (
		where = netcatFlags{
			listen:  fs.Bool("l", false, "listen instead of connecting"),
			numeric: fs.Bool("n", false, "look up no names: take only numeric addresses and ports"),
			v4:      fs.Bool("4", false, "the same as -net tcp4"),
			v6:      fs.Bool("6", false, "the same as -net tcp6"),
			unix:    fs.Bool("U", false, "the same as -net unix"),
			source:  fs.String("s", "", "connect from, or listen on, this local `ADDRESS`"),
			port:    fs.String("p", "", "connect from, or listen on, this local `PORT`"),
			net:     fs.network("net", "`NETWORK`: tcp, tcp4 or tcp6 for the fastest that works; sdp, shm or rdma to insist; unix"),
		}
		keep        = fs.Bool("k", false, "with -l, serve one connection after another")
		verbose     = fs.Bool("v", false, "report addresses and the transport on standard error")
		probe       = fs.Bool("z", false, "connect, send nothing, and close")
		detach      = fs.Bool("d", false, "do not read standard input")
		timeout     = fs.seconds("w", 0, "fail if connecting takes `SECONDS`, or nothing moves for that long")
		quit        = fs.seconds("q", forever, "once one side has finished sending, quit after `SECONDS` of silence from the other")
		showVersion = fs.Bool("version", false, "print the version")
		udp         = fs.Bool("u", false, "refused: there is no UDP")
		execute     = fs.String("e", "", "refused: sdpcat runs no `PROGRAM`")
	)
	fs.Bool("N", false, "half-close at the end of input, as is done anyway")
	operands, err := fs.parse(args)
	switch {
	case err != nil:
		return err
	case *showVersion:
		fmt.Println(version())
		return nil
	case *udp:
		return usagef("-u asks for UDP, but sdpnet carries only streams: use nc or socat for datagrams")
	case *execute != "":
		return usagef("-e would hand a program to whoever connects, so sdpcat runs none: join them with a named pipe instead")
	case *keep && !*where.listen:
		return usagef("-k needs -l")
	case *probe && *where.listen:
		return usagef("-z and -l do not go together")
	}
	if err := where.settleNetwork(); err != nil {
		return err
	}

	// Dying of a broken output would show the peer a clean end.
	signal.Ignore(syscall.SIGPIPE)
	r := &relay{output: newOutput(os.Stdout, os.Stdin), idle: *timeout, quit: *quit, listening: *where.listen, shared: *keep}
	if !*detach {
		r.input = newInput(os.Stdin)
	}
	if *where.listen {
		address, err := where.listenAddress(operands)
		if err != nil {
			return err
		}
		return listenAndRelay(*where.net, address, r, *verbose)
	}

	d, err := where.dialer(*timeout)
	if err != nil {
		return err
	}
	addresses, err := where.targets(operands, *probe)
	if err != nil {
		return err
	}
	if *probe {
		return scan(d, addresses, *verbose)
	}
	c, err := d.dial(context.Background(), addresses[0])
	if err != nil {
		return err
	}
	if *verbose {
		defer announce("connected to", c)()
	}
	return r.run(c)
}

// settleNetwork turns -4, -6 and -U into a network.
func (f netcatFlags) settleNetwork() error {
	for n, set := range map[network]bool{"tcp4": *f.v4, "tcp6": *f.v6, "unix": *f.unix} {
		if set && *f.net != "tcp" && *f.net != n {
			return usagef("-4, -6, -U and -net each choose a network: give only one")
		} else if set {
			*f.net = n
		}
	}
	if *f.net == "unix" && *f.source+*f.port != "" && !*f.listen {
		return usagef("-s and -p do not go with a Unix socket")
	}
	return nil
}

// address is network.address, which with -n takes no names.
func (f netcatFlags) address(operands []string, listening bool) (string, error) {
	address, err := f.net.address(operands, listening)
	if err != nil || !*f.numeric || *f.net == "unix" {
		return address, err
	}
	host, port, _ := net.SplitHostPort(address)
	if _, err := netip.ParseAddr(host); err != nil && host != "" {
		return "", usagef("%q is not a numeric address, which -n asks for", host)
	}
	if given := operands[len(operands)-1]; !strings.HasSuffix(given, port) {
		return "", usagef("%q is not a numeric port, which -n asks for", given)
	}
	return address, nil
}

func (f netcatFlags) listenAddress(operands []string) (string, error) {
	if *f.source != "" {
		operands = append([]string{*f.source}, operands...)
	}
	if *f.port != "" {
		operands = append(operands, *f.port)
	}
	return f.address(operands, true)
}

func (f netcatFlags) dialer(timeout time.Duration) (dialer, error) {
	d := dialer{network: *f.net, timeout: timeout}
	if *f.source+*f.port == "" {
		return d, nil
	}
	address, err := f.address([]string{*f.source, cmp.Or(*f.port, "0")}, true)
	if err != nil {
		return d, err
	}
	resolveAs := "tcp"
	if *f.net == "tcp4" || *f.net == "tcp6" {
		resolveAs = string(*f.net)
	}
	d.local, err = net.ResolveTCPAddr(resolveAs, address)
	return d, err
}

// targets returns the one address to dial, or if several are allowed, one for
// each port in HOST PORT LOW-HIGH ...
func (f netcatFlags) targets(operands []string, several bool) ([]string, error) {
	if !several || len(operands) < 2 || *f.net == "unix" {
		address, err := f.address(operands, false)
		return []string{address}, err
	}
	var addresses []string
	for _, word := range operands[1:] {
		ports, err := expandRange(word)
		if err != nil {
			return nil, err
		}
		for _, port := range ports {
			address, err := f.address([]string{operands[0], port}, false)
			if err != nil {
				return nil, err
			}
			addresses = append(addresses, address)
		}
	}
	return addresses, nil
}

// expandRange lists the ports of LOW-HIGH, and leaves any other word as it is.
func expandRange(word string) ([]string, error) {
	from, to, _ := strings.Cut(word, "-")
	low, lowErr := strconv.Atoi(from)
	high, highErr := strconv.Atoi(to)
	if lowErr != nil || highErr != nil {
		return []string{word}, nil // the name of a service may have a dash
	}
	if low < 1 || low > high || high > 65535 {
		return nil, usagef("%q is not a range of ports", word)
	}
	var ports []string
	for port := low; port <= high; port++ {
		ports = append(ports, strconv.Itoa(port))
	}
	return ports, nil
}

// scan connects to each address in turn, and succeeds if any is open.
func scan(d dialer, addresses []string, verbose bool) error {
	open := false
	for _, address := range addresses {
		c, err := d.dial(context.Background(), address)
		switch {
		case err == nil:
			if open = true; verbose {
				announce("connected to", c)
			}
			c.Close()
		case len(addresses) == 1, errors.As(err, new(*net.DNSError)):
			return err
		case verbose:
			logf("%v", err)
		}
	}
	if !open {
		return fmt.Errorf("none of the %d ports is open", len(addresses))
	}
	return nil
}

func listenAndRelay(nw network, address string, r *relay, verbose bool) error {
	l, err := nw.listen(address)
	if err != nil {
		return err
	}
	if nw == "unix" {
		defer closeBeforeDying(l)()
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
		report := func() {}
		if verbose {
			report = announce("connection from", c)
		}
		err = r.run(c)
		report()
		if !r.shared || isLocal(err) {
			return err
		}
		if err != nil {
			logf("%v", err)
		}
	}
}

// closeBeforeDying makes a fatal signal close l first, which removes its socket
// file. The process still dies of that signal, provided that it calls the
// returned function before it exits.
func closeBeforeDying(l net.Listener) (awaitDeath func()) {
	signals := make(chan os.Signal, 1)
	for _, sig := range []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP} {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	var dying sync.Mutex
	go func() {
		sig := <-signals
		dying.Lock()
		l.Close()
		signal.Stop(signals)
		if self, err := os.FindProcess(os.Getpid()); err != nil || self.Signal(sig) != nil {
			os.Exit(exitFailure)
		}
	}()
	return dying.Lock
}
