package cm

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// askers decides which of a listener's connections from other hosts are greeted: those whose
// address has asked over RDMA, and that have not withdrawn.
//
// Only the process that holds the RDMA port hears of either. Others that accept on the same
// TCP port consult it, at an abstract name.
type askers struct {
	ns   host.Namespace
	name string

	asked cache[netip.Addr, bool]

	mu                 sync.Mutex // makes one step of a look at these and a change
	withdrawn, granted cache[netip.AddrPort, bool]
	due                map[netip.AddrPort]*greeter // accepted here, and yet to greet
	consulted          *host.UnixListener          // from the first question until the port is given up
	hearing            bool                        // we hold the port, or wait for an adapter to hold it on
	holderSilentUntil  time.Time
}

// A verdict is what the holder of the port says of a connection.
type verdict = byte

const (
	notAsked verdict = iota
	hasWithdrawn
	mayGreet
)

// consultWait is how long a process waits for the one that holds the port.
const consultWait = 200 * time.Millisecond

var errUnasked = &config.Unavailable{
	Cause:  "the client's address has not asked for RDMA",
	Remedy: "if the client sets LocalAddr, use the address that its route to this host has",
}

func (k *askers) init(ns host.Namespace, bound netip.AddrPort) {
	k.ns, k.name = ns, "@sdpnet-askers/"+bound.String()
}

// mayHaveAsked reports false if we know that an address has not.
func (k *askers) mayHaveAsked(from netip.Addr) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.consulted == nil || k.asked.get(plain(from))
}

// answer deals with a request on the listener's RDMA port, if that is about anchored
// connections, and reports whether it was. It does not block.
func (k *askers) answer(r *rdmacm.Request, bound host.Bound, cfg *config.Config) bool {
	from := plain(r.Remote().Addr())
	if port, ok := bytes.CutPrefix(r.Data, []byte(withdrawal)); ok && len(port) >= 3 {
		dialer := netip.AddrPortFrom(from, binary.BigEndian.Uint16(port))
		reply := func() { r.RejectWith([]byte(k.withdraw(dialer))) }
		if g := k.takeDue(dialer); g != nil && port[2] == greetFirst {
			go func() {
				g.greetNow()
				reply()
			}()
		} else {
			reply()
		}
		return true
	}
	if !bytes.HasPrefix(r.Data, []byte(question[:len(answer)])) {
		return false
	}
	_, near := nearby(k.ns, r.Remote().Addr())
	switch {
	case !bytes.HasPrefix(r.Data, []byte(question)):
		r.Reject(config.RefusedVersion)
	case !bound.Serves(r.Local().Addr()) || cfg.ExcludedPeer(from) != nil || !near && !cfg.AnyAddress:
		r.Reject(config.RefusedAddress)
	default:
		k.asked.put(from, true, claimLife+believeFor)
		k.takeName()
		r.RejectWith([]byte(answer + question[len(answer):]))
	}
	return true
}

func (k *askers) addDue(dialer netip.AddrPort, g *greeter) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.due == nil {
		k.due = map[netip.AddrPort]*greeter{}
	}
	k.due[plainAddr(dialer)] = g
}

func (k *askers) takeDue(dialer netip.AddrPort) *greeter {
	k.mu.Lock()
	defer k.mu.Unlock()
	g := k.due[plainAddr(dialer)]
	delete(k.due, plainAddr(dialer))
	return g
}

func (k *askers) withdraw(dialer netip.AddrPort) (reply string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.granted.get(dialer) {
		return oneHasGone
	}
	if !k.withdrawn.get(dialer) && k.withdrawn.full() {
		return refusal // to forget an earlier one would break our word
	}
	k.withdrawn.forget(dialer) // so that the put has room
	k.withdrawn.put(dialer, true, 2*claimLife)
	return noneWillGo
}

// judge is asked once for each connection, just before its greeting would go.
func (k *askers) judge(dialer netip.AddrPort) verdict {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.withdrawn.get(dialer):
		k.withdrawn.forget(dialer)
		return hasWithdrawn
	case !k.asked.get(dialer.Addr()):
		return notAsked
	}
	k.granted.put(dialer, true, waitFor)
	return mayGreet
}

// takeClaim is a [greeter]'s.
func (k *askers) takeClaim(dialer netip.AddrPort) error {
	dialer = plainAddr(dialer)
	k.takeDue(dialer)
	v := k.consult(dialer)
	if v == notAsked {
		v = k.judge(dialer) // we hold the port, or did when the dialer asked
	}
	switch v {
	case mayGreet:
		return nil
	case hasWithdrawn:
		return errWithdrawn
	}
	return errUnasked
}

// consult asks the process that holds the port, if that is another of our user's or of root's.
func (k *askers) consult(dialer netip.AddrPort) verdict {
	k.mu.Lock()
	needless := k.consulted != nil || time.Now().Before(k.holderSilentUntil)
	k.mu.Unlock()
	if needless {
		return notAsked
	}
	c, err := k.ns.DialUnix(k.name)
	if err != nil {
		return notAsked
	}
	defer c.Close()
	if !isColleague(c) {
		return notAsked
	}
	address, v := dialer.Addr().As16(), []byte{notAsked}
	_, _ = c.Write(binary.BigEndian.AppendUint16(address[:], dialer.Port())) // if this fails, so does the read
	if _, err := c.Read(v); err != nil {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.holderSilentUntil = time.Now().Add(waitFor)
	}
	return v[0]
}

// isColleague also limits the wait for one.
func isColleague(c *host.UnixConn) bool {
	cred, err := c.Peer()
	return err == nil && host.IsOwnerOrRoot(cred.Uid) && c.SetDeadline(time.Now().Add(consultWait)) == nil
}

func (k *askers) setHearing(hearing bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.hearing = hearing
	if !hearing && k.consulted != nil {
		k.consulted.Close()
		k.consulted = nil
	}
}

func (k *askers) takeName() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.hearing && k.consulted == nil {
		if l, err := k.ns.ListenUnix(k.name); err == nil { // otherwise the others stay on TCP
			k.consulted = l
			go k.serve(l)
		}
	}
}

func (k *askers) serve(l *host.UnixListener) {
	for {
		c, err := l.Accept(context.Background())
		if err != nil {
			return
		}
		var b [18]byte
		if isColleague(c) {
			if _, err := io.ReadFull(c, b[:]); err == nil {
				_, _ = c.Write([]byte{k.judge(netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[:])).Unmap(), binary.BigEndian.Uint16(b[16:])))})
			}
		}
		c.Close()
	}
}
