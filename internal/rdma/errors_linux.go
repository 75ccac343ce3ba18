package rdma

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

var (
	errRemoved     = fmt.Errorf("%w: the RDMA device was removed", syscall.ENETDOWN)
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

// linkError is the end of a link for which event has come.
func linkError(event verbs.Event) error {
	switch event.Type {
	case verbs.DeviceRemoval:
		return errRemoved
	case verbs.Unreachable:
		return syscall.ETIMEDOUT
	}
	return syscall.ECONNRESET
}

// A reject's private data is this and the reason's byte.
const refusalMagic = "sdpn"

func encodeRefusal(reason setup.Refusal) []byte { return append([]byte(refusalMagic), byte(reason)) }

// dialError is the failure of a dial for which event has come.
func dialError(event verbs.Event) error {
	errno := syscall.EHOSTUNREACH
	if event.Status < 0 {
		errno = syscall.Errno(-event.Status)
	}
	switch event.Type {
	case verbs.AddrError, verbs.RouteError:
		return unresolved(errno)
	case verbs.Rejected:
		if reason, ok := bytes.CutPrefix(event.Data, []byte(refusalMagic)); ok && len(reason) > 0 {
			return setup.Refusal(reason[0])
		}
		return &setup.Unavailable{
			Cause:  "nothing serves that port over RDMA",
			Remedy: "listen with sdpnet, on an RDMA adapter's address or a wildcard",
			Err:    syscall.ECONNREFUSED,
		}
	case verbs.Unreachable:
		return ErrNoAnswer
	case verbs.ConnectError:
		return explain("the handshake", errno)
	}
	return &setup.Unavailable{Cause: "the RDMA handshake was cut off", Err: linkError(event)}
}

// ErrNoAnswer is the failure of a dial that the peer ignored.
var ErrNoAnswer error = &setup.Unavailable{
	Cause:  "the peer did not answer over RDMA",
	Remedy: "give it an RDMA device, and for RoCE let UDP port 4791 through",
	Err:    syscall.ETIMEDOUT,
}

func unresolved(err error) error {
	if errors.Is(err, syscall.ENODEV) {
		return noAdapter("the route to the peer", err)
	}
	if errors.Is(err, syscall.ETIMEDOUT) {
		err = syscall.EHOSTUNREACH // no neighbour answered, which TCP reports so
	}
	return &setup.Unavailable{Cause: "RDMA found no path to the peer", Remedy: "check the route, and the ports: rdma link", Err: err}
}

func noAdapter(what string, err error) error {
	if short := shortOfDescriptors(); short != nil {
		return short
	}
	return &setup.Unavailable{
		Cause:  "no RDMA adapter serves " + what,
		Remedy: "use an address that `sdpcat devices` lists",
		Err:    err,
	}
}

func portTaken(addr netip.AddrPort) error {
	return &setup.Unavailable{
		Cause:  fmt.Sprintf("RDMA port %d is taken", addr.Port()),
		Remedy: "find its holder: rdma resource show cm_id",
		Err:    syscall.EADDRINUSE,
	}
}
