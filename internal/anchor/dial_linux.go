package anchor

import (
	"context"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
)

func (p *Plan) prepare(ctx context.Context, t config.Transport, socket syscall.RawConn) error {
	if t == config.SHM {
		return p.prepareSHM(socket)
	}
	return p.prepareRDMA(ctx, socket)
}

// Failed says that the socket could not be connected.
func (p *Plan) Failed() {
	if p.transport == config.RDMA {
		listeners.forget(p.remote) // what listens there next may not be ours
	}
}
