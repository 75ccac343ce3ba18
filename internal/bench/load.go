package bench

import (
	"context"
	"net"
)

// A Dial makes a connection to a [Server].
type Dial func(context.Context) (net.Conn, error)

// A Load says how a workload is run. The workloads are its methods.
type Load struct {
	Dial  Dial
	Conns int // connections at once
	Size  int // bytes in a message
	Window

	// Memory, if set, gives the memory that an upload writes from.
	Memory func(size int) []byte
}

// orCause replaces the error of a connection that was closed because ctx ended.
func orCause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
