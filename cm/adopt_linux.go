//go:build sdprun

package cm

import (
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/stream"
)

// adoptedGuests are the trunks of all adopted connections, whose listeners we never see.
var adoptedGuests = guests{anchored: true}

var errUnclaimed = &config.Unavailable{Cause: "the client has made no claim in the rendezvous directory"}

// Adopt is Dialed or Accepted for a connection whose mark sdprun's shim has set or seen. It
// offers only shared memory. The connection has made so many calls, and they count as its work.
func Adopt(c stream.Anchor, dialed bool, calls int, cfg *config.Config) (*stream.Stream, error) {
	a := newAnchor(c, cfg)
	place, port := localPlace{host.NamespaceOf(a.socket), a.local, a.remote}, a.local.Port()
	if dialed {
		port = a.remote.Port()
	}
	for _, err := range []error{cfg.Excluded(config.SHM), cfg.ExcludedPort(port), cfg.ExcludedPeer(a.remote.Addr())} {
		if err != nil {
			return nil, err
		}
	}
	if host.Steered(a.socket) {
		return nil, config.ErrSteered
	}
	var p *pairing
	switch {
	case !dialed && markDirectory.isIn(host.ArrivalHops(a.socket, a.remote.Addr())):
		if cfg.Rendezvous != "" {
			p = newDirectoryAcceptor(a, directory(cfg.Rendezvous), &adoptedGuests)
		}
		if p == nil {
			return nil, errUnclaimed
		}
	case place.check() != nil:
		return nil, errRedirected
	case dialed:
		p = newSHMDialer(a, place, localID(a.local, a.remote), serverAt(place.realm(), a.remote))
	default:
		p = newSHMAcceptor(a, place, localID(a.remote, a.local), &adoptedGuests)
	}
	s := p.open()
	for range calls {
		p.Traffic(0)
	}
	return s, nil
}
