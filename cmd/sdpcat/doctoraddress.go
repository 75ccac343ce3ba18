package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/status"
)

func (r *doctorReport) examineAddress(timeout time.Duration) {
	r.Usable = r.Usable[:0]
	failures := map[string]error{}
	transports := []string{"shm", "rdma", "tcp"}
	for _, transport := range transports {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		c, err := route{Name: transport, Address: r.Address}.dial(ctx)
		cancel()
		if failures[transport] = err; err == nil {
			c.Close()
		}
	}
	for _, transport := range transports {
		err := failures[transport]
		if err != nil {
			err = r.explain(transport, err, failures["tcp"] == nil, timeout).about(r.Address)
		}
		r.addTransport(transport, outcomeOf("dial "+transport, "connected to "+r.Address, err))
	}
	if len(r.Usable) > 0 {
		r.examineChoice(timeout)
	}
}

// explain looks for evidence of why a dial failed.
func (r *doctorReport) explain(transport string, err error, tcpWorks bool, timeout time.Duration) diagnosis {
	d, target := diagnose(err), dialedAddr(err)
	switch {
	case transport != "tcp" && !tcpWorks:
		d.remedy = "" // what stops TCP may be all that is wrong
	case !target.IsValid():
	case transport != "tcp" && errors.Is(err, syscall.ECONNREFUSED):
		if why, ok := listenersReason(transport, target, timeout); ok {
			return diagnosis{"the server says: " + why.Cause, why.Remedy}
		}
	case transport == "tcp" && (errors.Is(err, syscall.ECONNREFUSED) || timedOut(err)):
		switch local, listens := kernelsView(target); {
		case listens && timedOut(err):
			return diagnosis{d.cause + ", although a socket listens there", "check the firewall (nft list ruleset), and whether its queue is full (ss -ltn sport = PORT)"}
		case listens:
			return diagnosis{d.cause + ", although a socket listens there", "check for a firewall or NAT rule: nft list ruleset; iptables-save"}
		case local && !timedOut(err):
			return diagnosis{d.cause + ", and nothing listens on that address", "start the server there, or to test: sdpcat bench -l PORT"}
		}
	}
	return d
}

// dialedAddr is the address that a failed dial had resolved its host to.
func dialedAddr(err error) netip.AddrPort {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		if a, ok := op.Addr.(*net.TCPAddr); ok && a != nil {
			return netip.AddrPortFrom(a.AddrPort().Addr().Unmap(), a.AddrPort().Port())
		}
	}
	return netip.AddrPort{}
}

// listenersReason asks a server on this host why it does not serve transport.
func listenersReason(transport string, target netip.AddrPort, timeout time.Duration) (status.Reason, bool) {
	if _, listens := kernelsView(target); !listens {
		return status.Reason{}, false
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	processes, _ := status.List(ctx) // some answers are better than none
	for _, p := range processes {
		for _, l := range p.Listeners {
			a, err := netip.ParseAddrPort(l.Addr)
			serves := err == nil && a.Port() == target.Port() && (a.Addr().IsUnspecified() || a.Addr() == target.Addr())
			if why, ok := l.PassedOver[transport]; ok && serves {
				return status.Reason{Cause: printable(why.Cause), Remedy: printable(why.Remedy)}, true
			}
		}
	}
	return status.Reason{}, false
}

// examineChoice dials as a program would, on the network "tcp".
func (r *doctorReport) examineChoice(timeout time.Duration) {
	c, err := dialer{network: "tcp", timeout: timeout}.dial(context.Background(), r.Address)
	if err != nil {
		r.add(outcomeOf("choice", "", r.explain("tcp", err, false, timeout).about(r.Address)))
		return
	}
	defer c.Close()
	info := sdpnet.InfoOf(c)
	r.Chosen = info.Transport.String()
	choice := check{"choice", statusOK, `the network "tcp" takes ` + r.Chosen, ""}
	if info.Sending != info.Transport {
		choice.Detail = fmt.Sprintf(`the network "tcp" will try to move to %s once a connection is in use`, r.Chosen)
	}
	for _, p := range info.PassedOver {
		if slices.Contains(r.Usable, p.Transport.String()) {
			d := diagnose(p)
			if timedOut(p) { // a more patient dial has just had an answer
				d = diagnosis{"the peer answers, but too slowly", "allow it longer, as with SDPNET_HANDSHAKE_TIMEOUT=" + timeout.String()}
			}
			choice = check{"choice", statusWarn, fmt.Sprintf("%s, not %v: %s", choice.Detail, p.Transport, d.cause), d.remedy}
			break
		}
	}
	r.add(choice)

	if link := containerLink(c); link != "" && info.Transport != sdpnet.SHM && os.Getenv("SDPNET_RENDEZVOUS") == "" {
		r.add(check{
			"containers", statusWarn, "the peer is reached through " + link + ", so it may be on this host",
			"check whether it is. Then a directory that both ends can write, in SDPNET_RENDEZVOUS at both, gives them shared memory",
		})
	}
}
