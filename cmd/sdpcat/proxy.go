package main

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const proxyHelp = `Usage: sdpcat proxy [flags] LISTEN TARGET

Accepts connections on LISTEN ([HOST:]PORT) and forwards each to TARGET
(HOST:PORT), with half-closes and resets intact. Two proxies carry any TCP
program over RDMA. On SIGTERM or SIGINT it stops listening, and exits when the
open connections have ended; a second signal resets them.

Example, for a Redis server on 10.0.0.2:
  sdpcat proxy 10.0.0.2:7000 127.0.0.1:6379      on the server
  sdpcat proxy 127.0.0.1:6379 10.0.0.2:7000      on the client
`

func runProxy(args []string) error {
	fs := newFlagSet(proxyHelp)
	var (
		listenNet = fs.network("listen-net", "the `NETWORK` of LISTEN")
		targetNet = fs.network("net", "the `NETWORK` of TARGET")
		timeout   = fs.seconds("w", 10*time.Second, "give up connecting to TARGET after `SECONDS`; 0 for no limit")
		drain     = fs.seconds("drain", 30*time.Second, "after a signal, reset what is still open after `SECONDS`; 0 for no limit")
		verbose   = fs.Bool("v", false, "report each connection and its transports on standard error")
	)
	operands, err := fs.parse(args)
	if err != nil {
		return err
	}
	if len(operands) != 2 {
		return usagef("want LISTEN and TARGET")
	}
	address, err := listenNet.address(operands[:1], true)
	if err != nil {
		return err
	}
	p := &proxy{network: *targetNet, timeout: *timeout, verbose: *verbose}
	if p.target, err = targetNet.address(operands[1:], false); err != nil {
		return err
	}

	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	signal.Ignore(syscall.SIGPIPE) // the loss of a log reader must not cut connections
	l, err := listenNet.listen(address)
	if err != nil {
		return err
	}
	if p.verbose {
		logf("listening on %v", l.Addr())
	}
	ctx, abort := context.WithCancel(context.Background())
	defer abort()
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		var forwarding sync.WaitGroup
		for c, err := accept(l); err == nil; c, err = accept(l) {
			forwarding.Go(func() { p.forward(ctx, c) })
		}
		forwarding.Wait()
	}()

	<-signals
	l.Close()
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

type proxy struct {
	network network
	target  string
	timeout time.Duration
	verbose bool
	open    atomic.Int64
}

// forward serves one client, and resets it if ctx ends first.
func (p *proxy) forward(ctx context.Context, client stream) {
	p.open.Add(1)
	defer p.open.Add(-1)
	target, err := p.network.dial(ctx, p.target, p.timeout)
	if err != nil {
		logf("%v: %v", client.RemoteAddr(), err)
		reset(client)
		return
	}
	if p.verbose {
		logf("%v over %s to %v over %s", client.RemoteAddr(), transportName(client), target.RemoteAddr(), transportName(target))
	}
	if err := join(ctx, client, target); err != nil && p.verbose {
		logf("%v: %v", client.RemoteAddr(), err)
	}
}
