package rdma

import (
	"context"
	"errors"
	"syscall"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// Every slot of the send queue is as large as the inline limit, and on a card
	// that memory is pinned. So more than defaultInline must be asked for.
	defaultInline = 256
	maxInline     = 1024

	// A shared receive queue may be empty for a moment. The sender then waits
	// for rnrTimer, which is 2.56 ms, as often as it takes.
	rnrTimer = 16
)

// inlineSteps are the limits of known devices, and some between. No query gives
// a device's limit: asking for too much fails.
var inlineSteps = [...]int{828, 512, 256, 220, 128, 101, 96, 64, 48, 32, 0}

// building bounds the threads that are blocked in making queue pairs.
var building = make(chan struct{}, 4)

// NewLink gives a resolved endpoint or a request its queue pair, with receives
// posted. On success the link owns the endpoint.
func NewLink(ctx context.Context, e *rdmacm.Endpoint, cfg *config.Config) (*Link, error) {
	select {
	case building <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	defer func() { <-building }()
	d, err := e.Device()
	if err != nil {
		return nil, err
	}
	if err := e.CheckMTU(); err != nil {
		return nil, err
	}
	w, err := enterWorkspace(home{d, e.Scope()})
	if err != nil {
		return nil, err
	}
	l := &Link{ep: e, work: w, lossTimeout: e.SetLossTimeout(cfg.LossTimeout)}
	l.spinLook = l.look
	l.direct.start(w, cfg.ZeroCopy)
	l.wake = make(chan struct{}, 1)
	if err := l.build(cfg); err != nil {
		l.dismantle()
		return nil, err
	}
	e.SetOwner((*endpointOwner)(l))
	if d.Removed() {
		l.evict(rdmacm.ErrRemoved) // the news came before we could be found
	}
	return l, nil
}

// build leaves what it has made, even if it fails, for dismantle.
func (l *Link) build(cfg *config.Config) (err error) {
	w, own := l.work, 1+recvDepth
	var srq *sharedQueue
	if cfg.SharedReceiveQueue {
		if srq, err = w.sharedQueue(); err != nil {
			return err
		}
		if srq != nil {
			own = 1
		}
	}
	buffers, err := w.pool.Get(bufpool.Essential, bufpool.MinSize, own)
	if err != nil {
		return rdmacm.Explain("registering buffers", err)
	}
	l.tx.start(buffers[0])
	qp := verbs.QPConfig{PD: w.domain.PD(), Sends: sendDepth, Recvs: recvDepth}
	if srq != nil {
		l.rx.srq, l.rx.size, qp.SRQ = srq, srqBufferSize, srq.handle
		srq.join()
	} else {
		l.rx.start(buffers[1:])
	}
	if l.cq, err = w.claimQueue(srq); err != nil {
		return err
	}
	qp.CQ = l.cq.handle
	if err := l.createQP(qp, cfg.InlineLimit); err != nil {
		return rdmacm.Explain("rdma_create_qp", err)
	}
	l.cq.join(l)
	if err := l.qp.Post(l.rx.repost, nil); err != nil {
		return rdmacm.Explain("ibv_post_recv", err)
	}
	l.rx.repost = l.rx.repost[:0]
	return nil
}

// createQP finds the most inline data, up to limit, that the device takes.
func (l *Link) createQP(config verbs.QPConfig, limit int) error {
	if limit == 0 {
		limit = defaultInline
	}
	config.Inline = max(min(limit, int(l.work.inlineLimit.Load())), 0)
	info, err := calls.createQP(l.ep, config)
	for _, step := range inlineSteps {
		if err != nil && step < config.Inline {
			config.Inline = step
			// Less inline data also needs less memory, which says nothing of the device.
			tooMuch := !errors.Is(err, syscall.ENOMEM)
			if info, err = calls.createQP(l.ep, config); err == nil && tooMuch {
				l.work.inlineLimit.Store(int32(step))
			}
		}
	}
	if err != nil {
		return err
	}
	l.qp, l.qpNum = info.QP, info.Num
	l.tx.inline = min(config.Inline, info.Inline)
	l.pinned.set(&l.work.dev.Attr, queuePairBytes(info.Inline))
	l.tx.scratch = make([]byte, chainLength*l.tx.inline)
	return nil
}

// endpointOwner is a Link as its endpoint sees it.
type endpointOwner Link

func (o *endpointOwner) Fail(cause error)  { (*Link)(o).fail(cause) }
func (o *endpointOwner) Evict(cause error) { (*Link)(o).evict(cause) }
func (o *endpointOwner) Failed() bool      { return o.cause.Load() != nil }

// Connect sends the request, and returns the private data of the reply.
func (l *Link) Connect(ctx context.Context, data []byte) ([]byte, error) {
	reply, err := l.ep.Connect(ctx, data)
	if err == nil {
		l.connected()
	}
	return reply, err
}

// Accept answers the request. The link can be used at once.
func (l *Link) Accept(data []byte) error {
	err := l.ep.Accept(data)
	if err == nil {
		l.connected()
	}
	return err
}

func (l *Link) connected() {
	l.answered = true
	if l.rx.srq != nil {
		_ = l.qp.SetRNRTimer(rnrTimer) // the default, 655 ms, is slow but works
	}
}
