package cm

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math"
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
	withdrawn, granted cache[netip.AddrPort, time.Time]
	due                map[netip.AddrPort]*greeter // accepted here, and yet to greet
	port, afterPort    *rdmacm.Listener            // nil unless we hold them
	hadPortSince       time.Time                   // for the after-port
	consulted          *host.UnixListener          // from the first question until the port is given up
	wasAsked           bool
	holderSilentUntil  time.Time
}

// A verdict is what the holder of the port says of a connection.
type verdict = byte

const (
	notAsked verdict = iota
	hasWithdrawn
	mayGreet
	tooOld
)

// consultWait is how long a process waits for the one that holds the port.
const consultWait = 200 * time.Millisecond

var errOlderThanPort = &config.Unavailable{Cause: "the connection was made before this server had its RDMA port"}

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
	if k.answerClaim(r) {
		return true
	}
	from := plain(r.Remote().Addr())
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

// answerClaim is answer for a request about one connection.
func (k *askers) answerClaim(r *rdmacm.Request) bool {
	if len(r.Data) < len(withdrawal)+2 {
		return false
	}
	dialer := netip.AddrPortFrom(plain(r.Remote().Addr()), binary.BigEndian.Uint16(r.Data[len(withdrawal):]))
	switch string(r.Data[:len(withdrawal)]) {
	case withdrawal:
		k.withdrawn.put(dialer, time.Now(), 2*claimLife)
		r.RejectWith(k.report(r.Local(), dialer))
	case greetNow:
		k.mu.Lock()
		g := k.due[dialer]
		k.mu.Unlock()
		go func() {
			if g != nil {
				g.greetNow()
			}
			r.RejectWith(k.report(r.Local(), dialer))
		}()
	default:
		return false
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

func (k *askers) removeDue(dialer netip.AddrPort) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.due, plainAddr(dialer))
	k.closeUnusedAfterPort()
}

// closeUnusedAfterPort is for a caller that holds mu.
func (k *askers) closeUnusedAfterPort() {
	if len(k.due) == 0 && k.afterPort != nil {
		go func(port io.Closer) { _ = port.Close() }(k.afterPort) // this may be its own handler
		k.afterPort = nil
	}
}

// hearingSince returns the time from which we have heard every withdrawal, and whether there is
// one. The caller holds mu.
func (k *askers) hearingSince() (time.Time, bool) {
	if k.port == nil || k.port.Err() != nil {
		return k.hadPortSince, k.afterPort != nil
	}
	return k.port.Since(), true
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (k *askers) report(local, dialer netip.AddrPort) []byte {
	k.mu.Lock()
	defer k.mu.Unlock()
	r := report{Magic: reportMagic, Greeted: time.Since(k.granted.get(dialer))}
	// An after-port can be that of several listeners, so it speaks only for its own connections.
	if since, hearing := k.hearingSince(); k.due[dialer] != nil {
		r.Heard = math.MaxInt64
	} else if hearing && k.port != nil {
		// A greeting that we have forgotten matters only while it is on its way.
		if s, err := k.ns.FindConnected(local, dialer); err != nil || s.Unacked > 0 {
			since = later(since, k.granted.wholeSince())
		}
		r.Heard = time.Since(since)
	}
	b, _ := binary.Append(nil, binary.BigEndian, r) // which cannot fail
	return b
}

// judge is asked once for each connection, just before its greeting would go.
func (k *askers) judge(dialer netip.AddrPort, made time.Time) verdict {
	k.mu.Lock()
	defer k.mu.Unlock()
	withdrawn := k.withdrawn.get(dialer)
	since, hearing := k.hearingSince()
	switch {
	case withdrawn.After(made.Add(-ageSlack)): // or else it was an earlier connection
		return hasWithdrawn
	case !hearing || !k.asked.get(dialer.Addr()):
		return notAsked
	case made.Add(ageSlack).Before(later(since, k.withdrawn.wholeSince())):
		return tooOld
	}
	k.granted.put(dialer, time.Now(), 2*claimLife)
	return mayGreet
}

// takeClaim is a [greeter]'s, for a connection that was made at that time.
func (k *askers) takeClaim(dialer netip.AddrPort, made time.Time) error {
	defer k.removeDue(dialer)
	dialer = plainAddr(dialer)
	v := k.judge(dialer, made)
	if v == notAsked {
		v = k.consult(dialer, made)
	}
	switch v {
	case mayGreet:
		return nil
	case hasWithdrawn:
		return errWithdrawn
	case tooOld:
		return errOlderThanPort
	}
	return errUnasked
}

// A consultation names a connection by its dialer, and by when it was made.
type consultation struct {
	Addr      [16]byte
	Port      uint16
	UnixMilli int64
}

// consult asks the process that holds the port, if that is another of our user's or of root's.
func (k *askers) consult(dialer netip.AddrPort, made time.Time) verdict {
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
	v := []byte{notAsked}
	_ = binary.Write(c, binary.BigEndian, consultation{dialer.Addr().As16(), dialer.Port(), made.UnixMilli()}) // if this fails, so does the read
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

// hearAt says that we hold the listener's RDMA port, or wait for an adapter to hold it on.
func (k *askers) hearAt(port *rdmacm.Listener) {
	k.mu.Lock()
	k.port = port
	wasAsked := k.wasAsked
	k.mu.Unlock()
	if wasAsked {
		k.takeName()
	}
}

// leavePort comes before that port is closed. Connections that have yet to greet keep the
// after-port, or stay on TCP if that is taken.
func (k *askers) leavePort(bound host.Bound, cfg *config.Config) {
	k.mu.Lock()
	needed := len(k.due) > 0
	k.mu.Unlock()
	var after *rdmacm.Listener
	if needed {
		at := netip.AddrPortFrom(bound.Addr.Addr(), afterPort(bound.Addr.Port()))
		after, _ = rdmacm.Listen(at, rdmacm.ListenOptions{Config: cfg, V6Only: bound.V6Only, Handle: func(r *rdmacm.Request) {
			if !k.answerClaim(r) {
				r.Reject(config.RefusedClosed)
			}
		}})
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.hadPortSince = time.Now()
	if k.port.Err() == nil {
		k.hadPortSince = k.port.Since()
	}
	k.port, k.afterPort = nil, after
	if k.consulted != nil {
		k.consulted.Close()
		k.consulted = nil
	}
	k.closeUnusedAfterPort() // the last may have greeted meanwhile
}

func (k *askers) takeName() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.wasAsked = true
	if k.port != nil && k.consulted == nil {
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
		var q consultation
		if isColleague(c) && binary.Read(c, binary.BigEndian, &q) == nil {
			made := time.Now().Add(-time.Since(time.UnixMilli(q.UnixMilli))) // by the monotonic clock
			_, _ = c.Write([]byte{k.judge(netip.AddrPortFrom(netip.AddrFrom16(q.Addr).Unmap(), q.Port), made)})
		}
		c.Close()
	}
}
