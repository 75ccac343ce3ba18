package rdmacm

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Request is a dialer's request, which the listener must reject, close or
// accept.
type Request struct {
	*Endpoint
	Data []byte // private data, padded with zeros
}

// Reject turns the dialer away, and closes the endpoint.
func (r *Request) Reject(reason config.Refusal) { r.RejectWith(encodeRefusal(reason)) }

// RejectWith is Reject with an answer of at most 148 bytes, for [Ask].
func (r *Request) RejectWith(data []byte) {
	if r.refusal != nil {
		data = r.refusal
	}
	_ = r.id.Reject(data) // if this fails, closing rejects too
	r.Close()
}

// Ask sends a request of at most 56 bytes that has no queue pair behind it, and
// returns the answer with which the listener rejects it, padded with zeros. A
// reject with no answer is an error, as in a dial. It never uses iWARP.
func Ask(ctx context.Context, local, remote netip.AddrPort, data []byte) ([]byte, error) {
	e, err := Bind(local, &config.Config{NoIWARP: true})
	if err != nil {
		return nil, err
	}
	defer e.Close()
	if err := e.resolve(ctx, remote, 0); err != nil {
		return nil, err
	}
	// The peer takes a second request with one number for a stale connection. So the
	// number is random, and from the top of the range, far from those of real pairs.
	param := e.param(data)
	param.QPNum = 0xf00000 + rand.Uint32N(0xfffff)
	if err := e.id.Connect(param); err != nil {
		return nil, Explain("rdma_connect", err)
	}
	if _, err = e.await(ctx); err == nil {
		return nil, errAccepted
	}
	if e.ended() && e.ending.Type == verbs.Rejected && len(bytes.TrimRight(e.ending.Data, "\x00")) > 0 {
		return e.ending.Data, nil
	}
	return nil, err
}
