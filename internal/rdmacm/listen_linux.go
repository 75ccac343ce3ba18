package rdmacm

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Request is a dialer's request, which the listener must reject, close or
// accept.
type Request struct {
	*Endpoint
	Data []byte // private data, padded with zeros
}

// Reject turns the dialer away, and closes the endpoint.
func (r *Request) Reject(reason setup.Refusal) {
	_ = r.id.Reject(encodeRefusal(reason)) // if this fails, closing rejects too
	r.Close()
}

// Listen serves addr. The kernel takes a loopback address for a wildcard. The
// handler runs on the manager's goroutine, and must not block.
func Listen(addr netip.AddrPort, v6only bool, handler func(*Request)) (*Endpoint, error) {
	e, err := newEndpoint(verbs.SpaceTCP, handler)
	if err != nil {
		return nil, err
	}
	if err = e.listen(addr, v6only); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Endpoint) listen(addr netip.AddrPort, v6only bool) error {
	if addr.Addr().Is6() {
		if err := e.id.SetV6Only(v6only || !addr.Addr().IsUnspecified()); err != nil {
			return Explain("rdma_set_option", err)
		}
	}
	if err := e.bind(addr); err != nil {
		return err
	}
	switch err := e.id.Listen(listenBacklog); {
	case errors.Is(err, syscall.EADDRINUSE):
		return portTaken(addr)
	case err != nil:
		return Explain("rdma_listen", err)
	}
	return nil
}
