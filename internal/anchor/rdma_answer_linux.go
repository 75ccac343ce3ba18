package anchor

import (
	"bytes"
	"io"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// listenRDMA holds the RDMA port for a listener that takes no direct dials.
func (a *Announcer) listenRDMA() (io.Closer, error) {
	if a.bound.Addr.Addr().IsLoopback() {
		return nil, rdmacm.ErrLoopback
	}
	handle := func(r *rdmacm.Request) {
		if !a.Answer(r) {
			r.Reject(config.RefusedAddress)
		}
	}
	return rdmacm.Listen(a.bound.Addr, rdmacm.ListenOptions{Config: a.cfg, V6Only: a.bound.V6Only, AwaitAdapter: true, Handle: handle})
}

// Answer deals with a request on the listener's RDMA port, if that is a dialer's
// question, and reports whether it was. It does not block.
func (a *Announcer) Answer(r *rdmacm.Request) bool {
	if !a.cfg.Fallback || !bytes.HasPrefix(r.Data, []byte(question[:len(question)-1])) {
		return false
	}
	from := plain(r.Remote().Addr())
	if !a.bound.Serves(r.Local().Addr()) || a.cfg.ExcludedPeer(from) != nil {
		r.Reject(config.RefusedAddress)
		return true
	}
	r.RejectWith([]byte(answer + "\x02"))
	return true
}

func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

// acceptedRDMA returns the stream of a connection that bears the mark, or nil.
func (a *Announcer) acceptedRDMA(c stream.Anchor, remote netip.AddrPort) *stream.Stream {
	if !a.cfg.Allowed.Has(config.RDMA) || remote.Addr().IsLoopback() || rdmacm.Check() != nil {
		return nil
	}
	return newStream(c, Config{Settings: a.cfg, Greeted: true, Way: &rdmaAcceptor{rdmaEnds: newRDMAEnds(c, a.cfg)}})
}
