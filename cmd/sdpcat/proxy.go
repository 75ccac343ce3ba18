package main

import (
	"context"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
)

const proxyHelp = `Usage:
  sdpcat proxy [flags] LISTEN TARGET
  sdpcat proxy [flags] TARGET            with sockets from systemd (LISTEN_FDS)

Accepts connections on LISTEN ([HOST:]PORT) and forwards each to TARGET
(HOST:PORT), with half-closes and resets intact. Two proxies carry any TCP
program between hosts over RDMA. Within one host a proxy is slower than TCP. On
SIGTERM or SIGINT it stops listening, and exits when the open connections have
ended; a second signal resets them.

Example, for a Redis server on 10.0.0.2:
  sdpcat proxy 10.0.0.2:7000 127.0.0.1:6379      on the server
  sdpcat proxy 127.0.0.1:6379 10.0.0.2:7000      on the client
`

// spareDescriptors are those that a proxy needs besides two for each connection.
const spareDescriptors = 32

func runProxy(args []string) error {
	fs := newFlagSet(proxyHelp)
	var (
		listenNet = fs.network("listen-net", "the `NETWORK` of LISTEN")
		targetNet = fs.network("net", "the `NETWORK` of TARGET")
		timeout   = fs.seconds("w", 10*time.Second, "give up connecting to TARGET after `SECONDS`; 0 for no limit")
		drain     = fs.seconds("drain", 30*time.Second, "after a signal, reset what is still open after `SECONDS`; 0 for no limit")
		maxConns  = fs.Int("max-conns", max((descriptorLimit()-spareDescriptors)/2, 1), "forward at most `N` connections at once; further clients wait")
		verbose   = fs.Bool("v", false, "report each connection and its transports on standard error")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	inherits := len(operands) == 1 && passedSockets() > 0
	switch {
	case len(operands) != 2 && !inherits:
		return usagef("want LISTEN and TARGET")
	case *maxConns < 1:
		return usagef("-max-conns must be above zero")
	}
	p := &proxy{dialer: dialer{network: *targetNet, timeout: *timeout}, slots: make(chan struct{}, *maxConns), verbose: *verbose}
	if p.target, err = targetNet.address(operands[len(operands)-1:], false); err != nil {
		return err
	}

	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	signal.Ignore(syscall.SIGPIPE) // the loss of a log reader must not cut connections
	var listeners []net.Listener
	if inherits {
		listeners, err = passedListeners()
	} else {
		listeners, err = listenOnOperand(*listenNet, operands[0])
	}
	if err != nil {
		return err
	}
	ctx, abort := context.WithCancel(context.Background())
	defer abort()
	var serving sync.WaitGroup
	for _, l := range listeners {
		if p.verbose {
			logf("listening on %v", l.Addr())
		}
		serving.Go(func() { p.serve(ctx, l) })
	}
	drained := make(chan struct{})
	go func() {
		serving.Wait()
		close(drained)
	}()

	<-signals
	for _, l := range listeners {
		l.Close()
	}
	if n := p.open.Load(); n > 0 {
		logf("draining; connections still open: %d", n)
	}
	var expired <-chan time.Time
	if *drain > 0 {
		expired = time.After(*drain)
	}
	select {
	case <-drained:
		return nil
	case <-signals:
	case <-expired:
	}
	logf("resetting the connections that are still open: %d", p.open.Load())
	abort()
	<-drained
	return errReported
}

func listenOnOperand(n network, operand string) ([]net.Listener, error) {
	address, err := n.address([]string{operand}, true)
	if err != nil {
		return nil, err
	}
	l, err := n.listen(address)
	return []net.Listener{l}, err
}

type proxy struct {
	dialer  dialer
	target  string
	slots   chan struct{} // holds a token for each connection that is being forwarded
	verbose bool
	open    atomic.Int64
}

// serve forwards the clients of l until l is closed and they have all ended. At
// the limit it holds one client, and leaves the others in the listener's queue.
func (p *proxy) serve(ctx context.Context, l net.Listener) {
	var forwarding sync.WaitGroup
	defer forwarding.Wait()
	for c, err := accept(l); err == nil; c, err = accept(l) {
		p.open.Add(1)
		p.slots <- struct{}{}
		forwarding.Go(func() {
			p.forward(ctx, c)
			p.open.Add(-1)
			<-p.slots
		})
	}
}

// forward serves one client, and resets it if ctx ends first.
func (p *proxy) forward(ctx context.Context, client stream) {
	target, err := p.dialer.dial(ctx, p.target)
	if err != nil {
		logf("%v: %v", client.RemoteAddr(), err)
		reset(client)
		return
	}
	if p.verbose {
		logf("%v over %s to %v over %s", client.RemoteAddr(), transportName(client), target.RemoteAddr(), transportName(target))
		for side, c := range map[string]net.Conn{"client": client, "target": target} {
			if fast := sdpnet.TransportOf(c); canMove(c) {
				defer func() { logf("%v: %s side: %s", client.RemoteAddr(), side, strings.Join(history(c, fast), "; ")) }()
			}
		}
	}
	if err := join(ctx, client, target); err != nil && p.verbose {
		logf("%v: %v", client.RemoteAddr(), err)
	}
}
