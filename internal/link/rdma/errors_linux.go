package rdma

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

var (
	errDeviceFatal = fmt.Errorf("%w: the RDMA device failed", syscall.ENETDOWN)
	errQueueFailed = fmt.Errorf("%w: a shared RDMA queue failed", syscall.ECONNABORTED)
	errPairFailed  = fmt.Errorf("%w: the RDMA queue pair failed", syscall.ECONNRESET)
	errBadAccess   = fmt.Errorf("%w: the peer made an RDMA request that it has no right to", syscall.ECONNRESET)
	errOverrun     = fmt.Errorf("%w: the peer sent more messages than it has buffers for", syscall.EPROTO)
)

// completionError is the end of a link on which a work request failed. The
// ordinary ends are bare errnos, which read as TCP's do.
func completionError(status verbs.Status) error {
	switch status {
	case verbs.Flushed:
		return syscall.ECONNRESET
	case verbs.RetryExceeded, verbs.ResponseTimeout:
		return syscall.ETIMEDOUT
	}
	return fmt.Errorf("%w: RDMA: %v", syscall.ECONNRESET, status)
}

// postError is the end of a link whose device has refused a request.
func postError(err error) error {
	if errors.Is(err, syscall.EACCES) {
		return rdmacm.ErrCredentials // a software device posts by a system call
	}
	return fmt.Errorf("%w: ibv_post_send: %w", syscall.ECONNRESET, err)
}
