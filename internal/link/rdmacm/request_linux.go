package rdmacm

import (
	"bytes"
	"context"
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

// Ask sends a request of at most 56 bytes whose queue pair is never connected, and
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
	// The peer takes a request that repeats a live queue pair's number for a sign that
	// the pair is stale, and disconnects it. So the number is that of a pair of ours.
	number, release, err := e.device.Load().reserveQPNumber()
	if err != nil {
		return nil, Explain("ibv_create_qp", err)
	}
	defer release()
	param := e.param(data)
	param.QPNum = number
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

// reserveQPNumber makes a queue pair that only holds its number, until release.
func (d *Device) reserveQPNumber() (number uint32, release func(), err error) {
	pd, err := d.Context.AllocPD()
	if err != nil {
		return 0, nil, err
	}
	cq, err := d.Context.CreateCQ(2, 0, 0)
	if err != nil {
		_ = pd.Dealloc()
		return 0, nil, err
	}
	// These fail only if the device has gone, and its objects with it.
	releaseOthers := func() { _, _ = cq.Destroy(), pd.Dealloc() }
	qp, err := pd.CreateLoneQP(cq, 0)
	if err != nil {
		releaseOthers()
		return 0, nil, err
	}
	return qp.Num, func() {
		_ = qp.QP.Destroy()
		releaseOthers()
	}, nil
}
