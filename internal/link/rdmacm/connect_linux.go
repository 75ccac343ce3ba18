package rdmacm

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// A request is sent again after ackUnit << n, and retries times. On Soft-RoCE,
	// 7 would mean for ever.
	ackUnit = 4096 * time.Nanosecond
	retries = 6

	defaultLossTimeout = 4 * time.Second

	// A sender that finds no receive buffer tries again as often as it takes.
	rnrForever = 7
)

// Owner is what uses an endpoint's queue pair. Its methods run on the goroutine
// of the event channel, and must not block.
type Owner interface {
	// Fail says that the connection has lost its peer.
	Fail(cause error)
	// Evict is Fail when the device is lost. All that was made on it must be freed soon.
	Evict(cause error)
	// Failed reports whether the owner has given the connection up.
	Failed() bool
}

// SetOwner has o told of the connection's end.
func (e *Endpoint) SetOwner(o Owner) { e.owner.Store(&o) }

// Device returns the device of a request or a resolved endpoint. It stays open
// for as long as the endpoint.
func (e *Endpoint) Device() (*Device, error) {
	if err := e.attach(); err != nil {
		return nil, err
	}
	if d := e.device.Load(); d != nil {
		return d, nil
	}
	return nil, noAdapter("the route to the peer", syscall.ENODEV)
}

// Port is the number of the device's port that the connection uses.
func (e *Endpoint) Port() uint8 { return e.route.Port }

// Reads is how many RDMA reads of ours may be outstanding, once connected.
func (e *Endpoint) Reads() int { return int(e.readsSent) }

// CreateQP gives the endpoint its queue pair. The error is a bare errno.
func (e *Endpoint) CreateQP(cfg verbs.QPConfig) (verbs.QPInfo, error) {
	info, err := e.id.CreateQP(cfg)
	e.ourQP = info.Num
	return info, err
}

// Ends names the two queue pairs of a connection, each by its GID and number. Unlike the
// addresses, which a peer can misstate, these are where the adapters send their packets.
func (e *Endpoint) Ends() (ours, theirs []byte) {
	ourGID, theirGID := e.id.PathGIDs()
	return binary.BigEndian.AppendUint32(ourGID[:], e.ourQP), binary.BigEndian.AppendUint32(theirGID[:], e.theirQP)
}

// DetachQP makes the endpoint forget its queue pair, which can then be destroyed.
func (e *Endpoint) DetachQP() {
	e.connecting.Wait()
	manager.mu.Lock() // fetching an event may change the pair's state
	defer manager.mu.Unlock()
	e.id.DetachQP()
}

// ackExponent returns the n for which all the tries take most nearly loss.
func ackExponent(loss time.Duration) uint8 {
	n := math.Log2(float64(cmp.Or(loss, defaultLossTimeout)) / float64((retries+1)*ackUnit))
	return uint8(min(max(math.Round(n), 8), 31))
}

// SetLossTimeout says, before Connect or Accept, how long the queue pair rides
// out loss. It returns how long the device will really go on trying.
func (e *Endpoint) SetLossTimeout(loss time.Duration) time.Duration {
	e.lossTimeout = loss
	return (retries + 1) * ackUnit << ackExponent(loss)
}

func (e *Endpoint) param(data []byte) verbs.ConnParam {
	attr := &e.device.Load().Attr
	e.readsServed = uint8(min(int(e.readsServed), attr.MaxReadsServed, maxReads))
	e.readsSent = uint8(min(int(e.readsSent), attr.MaxReadsSent, maxReads))
	_ = e.id.SetAckTimeout(ackExponent(e.lossTimeout)) // older kernels and iWARP have their own
	return verbs.ConnParam{
		Data:        data,
		ReadsServed: e.readsServed, ReadsSent: e.readsSent,
		Retries: retries, RNRRetries: rnrForever,
	}
}

// Connect sends the request, and returns the private data of the reply.
func (e *Endpoint) Connect(ctx context.Context, data []byte) ([]byte, error) {
	if err := e.sendRequest(ctx, e.param(data)); err != nil {
		return nil, err
	}
	event, err := e.await(ctx)
	if err != nil && e.ended() && e.ending.Type == verbs.Rejected && e.learnMTU(e.ending.Data) {
		return nil, ErrNarrower
	}
	if err != nil {
		return nil, err
	}
	e.theirQP = event.QPNum
	if !e.device.Load().Attr.IWARP {
		e.readsSent = min(e.readsSent, event.ReadsSent)
	}
	return event.Data, nil
}

// sendRequest obeys ctx on iWARP too, where the kernel may keep the call for seconds.
func (e *Endpoint) sendRequest(ctx context.Context, param verbs.ConnParam) error {
	result := make(chan error, 1)
	if e.device.Load().Attr.IWARP {
		e.connecting.Go(func() { result <- e.id.Connect(param) })
	} else {
		result <- e.id.Connect(param)
	}
	select {
	case err := <-result:
		if err != nil {
			return Explain("rdma_connect", err)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Accept answers a request. The queue pair can be used at once.
func (e *Endpoint) Accept(data []byte) error {
	if err := e.id.Accept(e.param(data)); err != nil {
		return Explain("rdma_accept", err)
	}
	return nil
}

// Establish says that data has overtaken the last message of the handshake. It
// fails if that has come meanwhile.
func (e *Endpoint) Establish() error { return e.id.Establish() }

// Disconnect tells the peer, or answers it. Unsent requests are lost.
func (e *Endpoint) Disconnect() error { return e.id.Disconnect() }
