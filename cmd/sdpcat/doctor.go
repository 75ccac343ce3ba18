package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/config"
)

const doctorHelp = `Usage: sdpcat doctor [flags] [HOST PORT]

Checks what shared memory and RDMA need on this host, and gives the cure of
each failure whose cause it has seen. For any other it says what to check. With
an address, it also connects there over each transport, sends nothing, and closes.

It exits with 0 if shared memory or RDMA works here, or, with an address, if
any transport reaches it.

Examples:
  sdpcat doctor
  sdpcat doctor -json 10.0.0.2 9000
`

const loopback = "127.0.0.1"

type verdict string

const (
	statusOK   verdict = "ok"
	statusWarn verdict = "warn"
	statusFail verdict = "fail"
)

// A check is one finding.
type check struct {
	Name   string  `json:"name"`
	Status verdict `json:"status"`
	Detail string  `json:"detail"` // what was found, or the cause of a failure
	Remedy string  `json:"remedy,omitempty"`
}

// outcomeOf makes a check of an attempt.
func outcomeOf(name, success string, err error) check {
	if err != nil {
		d := diagnose(err)
		return check{name, statusFail, d.cause, d.remedy}
	}
	return check{name, statusOK, success, ""}
}

type doctorReport struct {
	Checks []check `json:"checks"`

	// Usable lists the transports that work, fastest first: on this host, or
	// to Address if there is one.
	Usable  []string `json:"usable"`
	Address string   `json:"address,omitempty"`

	// Chosen is the transport of a dial to Address on the network "tcp".
	Chosen string `json:"chosen,omitempty"`
}

func runDoctor(args []string) error {
	fs := newFlagSet(doctorHelp)
	var (
		asJSON  = fs.Bool("json", false, "print the findings as JSON")
		timeout = fs.seconds("w", tryTimeout, "give each attempt to connect `SECONDS`")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if *timeout == 0 {
		return usagef("-w must be above zero")
	}
	r := doctorReport{Usable: []string{}}
	if len(operands) > 0 {
		if r.Address, err = network("tcp").address(operands, false); err != nil {
			return err
		}
	}

	r.examineHost(*timeout)
	healthy := slices.ContainsFunc(r.Usable, func(name string) bool { return name != "tcp" })
	if r.Address != "" {
		r.examineAddress(*timeout)
		healthy = len(r.Usable) > 0
	}
	if *asJSON {
		err = printJSON(r)
	} else {
		err = r.write(os.Stdout)
	}
	if err == nil && !healthy {
		return errReported
	}
	return err
}

func (r *doctorReport) add(checks ...check) { r.Checks = append(r.Checks, checks...) }

func (r *doctorReport) addTransport(transport string, c check) {
	r.add(c)
	if c.Status == statusOK && !slices.Contains(r.Usable, transport) {
		r.Usable = append(r.Usable, transport)
	}
}

func (r *doctorReport) examineHost(timeout time.Duration) {
	if cfg, err := config.Default(); err == nil && cfg.Allowed != config.AllTransports { // the checks below report an error
		r.add(check{"settings", statusWarn, "SDPNET_TRANSPORTS allows only " + cfg.Allowed.String(), "unset SDPNET_TRANSPORTS"})
	}
	r.addTransport("shm", selfTest("shared memory", "shm", loopback, timeout))
	if slices.Contains(r.Usable, "shm") {
		r.add(moveTest(sdpnet.SHM, loopback, timeout))
	}
	r.add(hostChecks()...)
	checks, addrs := adapterChecks()
	r.add(checks...)
	for _, ip := range addrs {
		direct := selfTest("rdma", "rdma", ip.String(), timeout)
		if r.addTransport("rdma", direct); direct.Status == statusOK {
			r.add(moveTest(sdpnet.RDMA, ip.String(), timeout))
		}
	}
	r.addTransport("tcp", selfTest("tcp", "tcp", loopback, timeout))
}

// selfTest listens on host, connects, and has one message echoed.
func selfTest(name, transport, host string, timeout time.Duration) check {
	r := route{Name: transport, Address: net.JoinHostPort(host, "0")}
	l, err := r.listen()
	if err == nil {
		defer l.Close()
		go (&bench.Server{MaxConns: 1, RequestTimeout: timeout, Lifetime: timeout}).Serve(l)
		r.Address = l.Addr().String()
		err = r.try(timeout)
	}
	c := outcomeOf(name, "a message went there and back on "+host, err)
	if host == loopback && (errors.Is(err, syscall.ENETUNREACH) || errors.Is(err, syscall.EADDRNOTAVAIL)) {
		c.Remedy = "ip link set lo up"
	}
	return c
}

// moveTest connects to itself on the network "tcp", and echoes messages until the
// stream has moved to transport.
func moveTest(transport sdpnet.Transport, host string, timeout time.Duration) check {
	name := "tcp to " + transport.String()
	options := sdpnet.Options{Transports: []sdpnet.Transport{transport, sdpnet.TCP}, HandshakeTimeout: timeout, RDMAAnyAddress: true}
	ctx, cancel := context.WithTimeout(context.Background(), 4*timeout) // a handshake gets a quarter of it
	defer cancel()
	l, err := (&sdpnet.ListenConfig{Options: options}).Listen(ctx, "tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return outcomeOf(name, "", err)
	}
	defer l.Close()
	go (&bench.Server{MaxConns: 1, RequestTimeout: timeout, Lifetime: 4 * timeout}).Serve(l)
	var c net.Conn
	e, err := bench.DialEcho(ctx, func(ctx context.Context) (_ net.Conn, err error) {
		c, err = (&sdpnet.Dialer{Options: options}).DialContext(ctx, "tcp", l.Addr().String())
		return c, err
	}, smallMessage)
	if err != nil {
		return outcomeOf(name, "", err)
	}
	defer e.Close()
	for start := time.Now(); err == nil; time.Sleep(time.Millisecond) {
		info := sdpnet.InfoOf(c)
		if info.Sending == transport && info.Receiving == transport {
			break
		}
		if i := slices.IndexFunc(info.PassedOver, func(p *sdpnet.PathError) bool { return p.Transport == transport }); i >= 0 {
			err = info.PassedOver[i]
		} else if err = e.RoundTrip(); err == nil && time.Since(start) > timeout {
			err = fmt.Errorf("the stream had not moved after %v", timeout)
		}
	}
	return outcomeOf(name, "a TCP connection's stream moved on "+host, err)
}

func (r *doctorReport) write(w io.Writer) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, c := range r.Checks {
		fmt.Fprintf(t, "%s\t%s\t%s\n", c.Status, c.Name, c.Detail)
		if look, ok := strings.CutPrefix(c.Remedy, lookPrefix); ok {
			fmt.Fprintf(t, "\t\tcheck: %s\n", look)
		} else if c.Remedy != "" {
			fmt.Fprintf(t, "\t\tcure: %s\n", c.Remedy)
		}
	}
	where, usable := "on this host", "nothing"
	if r.Address != "" {
		where = "to " + r.Address
	}
	if len(r.Usable) > 0 {
		usable = strings.Join(r.Usable, ", ")
	}
	fmt.Fprintf(t, "\nUsable %s: %s.\n", where, usable)
	return t.Flush()
}
