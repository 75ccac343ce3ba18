package cm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/sdp"
)

const (
	// A listener has at most this many RDMA handshakes under way, in all and with
	// one address. Each also holds a place in the backlog.
	maxRDMAHandshakes        = 4096
	maxRDMAHandshakesPerPeer = 1024
)

type rdmaListener struct {
	bound  host.Bound // with an index for a zone
	cfg    *config.Config
	queue  *Queue
	askers *askers

	port *rdmacm.Listener

	mu      sync.Mutex
	pending int
	perPeer map[netip.Addr]int
	streams map[*sdp.Conn]struct{} // waiting to be confirmed; nil once closed
}

// listenRDMA serves over RDMA the address to which a TCP socket is bound. A wildcard serves
// every adapter, also those that are added later. Without a queue it takes no direct dials.
func listenRDMA(bound host.Bound, cfg *config.Config, q *Queue, k *askers) (*rdmaListener, error) {
	if bound.Addr.Addr().IsLoopback() {
		return nil, cmp.Or(rdmacm.Check(), rdmacm.ErrLoopback)
	}
	l := &rdmaListener{bound: bound, cfg: cfg, queue: q, askers: k, perPeer: map[netip.Addr]int{}, streams: map[*sdp.Conn]struct{}{}}
	var err error
	l.port, err = rdmacm.Listen(bound.Addr, rdmacm.ListenOptions{Config: cfg, V6Only: bound.V6Only, AwaitAdapter: cfg.Fallback, Handle: l.request})
	if err != nil {
		return nil, err
	}
	k.hearAt(l.port)
	return l, nil
}

// close frees the port and resets the handshakes that are under way.
func (l *rdmaListener) close() {
	l.mu.Lock()
	streams := l.streams
	l.streams = nil
	l.mu.Unlock()
	for s := range streams {
		go s.Abort()
	}
	l.askers.leavePort(l.bound, l.cfg)
	_ = l.port.Close() // which cannot fail
}

// request must not block.
func (l *rdmaListener) request(r *rdmacm.Request) {
	if l.cfg.Fallback && l.askers.answer(r, l.bound, l.cfg) {
		return
	}
	if l.queue == nil {
		r.Reject(config.RefusedAddress)
		return
	}
	peer := r.Remote().Addr()
	l.mu.Lock()
	admitted := l.pending < maxRDMAHandshakes && l.perPeer[peer] < maxRDMAHandshakesPerPeer
	if admitted {
		l.pending++
		l.perPeer[peer]++
	}
	l.mu.Unlock()
	if !admitted {
		r.Reject(config.RefusedLimit) // here, so that a flood costs no goroutines
		return
	}
	go func() {
		if err := l.serve(r); err != nil {
			l.cfg.Log.Debug("sdpnet: an RDMA handshake failed", "address", l.bound.Addr, "peer", peer, "reason", err)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.pending--
		if l.perPeer[peer]--; l.perPeer[peer] == 0 {
			delete(l.perPeer, peer)
		}
	}()
}

// serves reports whether a TCP socket bound as ours is would take a connection
// between these addresses. The kernel's RDMA side is not so strict.
func (l *rdmaListener) serves(local, remote netip.Addr) bool {
	for _, a := range [...]netip.Addr{local, remote} {
		if !a.IsValid() || a.IsLoopback() || a.IsUnspecified() || a.IsMulticast() {
			return false
		}
	}
	return l.bound.Serves(local) && l.cfg.ExcludedPeer(remote) == nil
}

func (l *rdmaListener) serve(r *rdmacm.Request) error {
	theirs, err := sdp.ParseHello(r.Data)
	if err == nil && !l.serves(r.Local().Addr(), r.Remote().Addr()) {
		err = config.RefusedAddress
	}
	if err == nil {
		err = l.queue.admit()
	}
	if err != nil {
		reason, _ := errors.AsType[config.Refusal](err)
		r.Reject(reason)
		return err
	}
	c := Conn{
		Local:  host.NameZone(netip.AddrPortFrom(r.Local().Addr(), l.bound.Addr.Port())),
		Remote: host.NameZone(netip.AddrPortFrom(r.Remote().Addr(), theirs.Port)),
		RDMA:   true,
	}
	if c.Stream, err = l.accept(r, theirs, c.Remote); err != nil {
		l.queue.withdraw()
		return err
	}
	l.queue.deliver(c)
	return nil
}

var errNeverCame = errors.New("the dialer did not come through the TCP port")

func (l *rdmaListener) accept(r *rdmacm.Request, theirs sdp.Hello, from netip.AddrPort) (*sdp.Conn, error) {
	k, err := rdma.NewLink(context.Background(), r.Endpoint, l.cfg)
	if err != nil {
		r.Reject(config.RefusedMemory)
		return nil, err
	}
	ours := sdp.NewHello(k, l.cfg)
	cancel := l.queue.expect(from, proofOf(theirs.Nonce))
	if err := k.Accept(ours.AppendAck(nil)); err != nil {
		cancel()
		k.Close(link.Abandon)
		return nil, err
	}
	stream := sdp.Open(k, ours, theirs, l.cfg)
	if err = l.awaitConfirm(stream); err != nil {
		time.AfterFunc(proofGrace, func() { cancel() })
	} else if !cancel() {
		err = errNeverCame // so neither its address nor the firewall has been tested
	}
	if err != nil {
		stream.Abort()
		return nil, err
	}
	return stream, nil
}

func (l *rdmaListener) awaitConfirm(s *sdp.Conn) error {
	l.mu.Lock()
	if l.streams == nil {
		l.mu.Unlock()
		return config.RefusedClosed
	}
	l.streams[s] = struct{}{}
	l.mu.Unlock()

	err := s.AwaitConfirm(time.Now().Add(rdmaHandshakeLimit))

	l.mu.Lock()
	delete(l.streams, s)
	l.mu.Unlock()
	return err
}
