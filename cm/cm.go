package cm

import (
	"net/netip"

	"github.com/sdpnet/sdpnet/sdp"
)

// Conn is a connected stream and its addresses.
type Conn struct {
	Stream        *sdp.Conn
	Local, Remote netip.AddrPort // zero if it was made through a Unix socket file
	RDMA          bool           // otherwise shared memory
}

// Queue is a listener's backlog. Its methods do not block.
type Queue interface {
	// Admit reserves a place, or returns the refusal for the dialer.
	Admit() error
	// Deliver fills a reserved place. It resets c if the listener has closed.
	Deliver(c Conn)
	// Withdraw gives a reserved place back.
	Withdraw()
	// Expect has the TCP connection that comes from the given address answered
	// with reply and closed, instead of accepted, until cancel is called, which
	// reports whether it came.
	Expect(from netip.AddrPort, reply []byte) (cancel func() (came bool))
}
