package rdmacm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// ErrRemoved is the end of everything on a device that has been removed.
var ErrRemoved = fmt.Errorf("%w: the RDMA device was removed", syscall.ENETDOWN)

// endError is the end of a connection for which event has come.
func endError(event verbs.Event) error {
	switch event.Type {
	case verbs.DeviceRemoval:
		return ErrRemoved
	case withdrawn:
		return ErrCredentials
	case verbs.Unreachable:
		return syscall.ETIMEDOUT
	}
	return syscall.ECONNRESET
}

// A reject's private data is this and the reason's byte.
const refusalMagic = "sdpn"

func encodeRefusal(reason config.Refusal) []byte { return append([]byte(refusalMagic), byte(reason)) }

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
			return config.Refusal(reason[0])
		}
		return &config.Unavailable{
			Cause:  "nothing serves that port over RDMA",
			Remedy: "check on the server whether it uses sdpnet, and why it has no RDMA: sdpcat ls -v",
			Err:    syscall.ECONNREFUSED,
		}
	case verbs.Unreachable:
		return ErrNoAnswer
	case withdrawn:
		return ErrCredentials
	case verbs.ConnectError:
		return Explain("the handshake", errno)
	}
	return &config.Unavailable{Cause: "the RDMA handshake was cut off", Err: endError(event)}
}

// ErrNoAnswer is the failure of a dial that the peer ignored.
var ErrNoAnswer error = &config.Unavailable{
	Cause:  "the peer did not answer over RDMA",
	Remedy: "check whether it is only slow, whether it has an RDMA device, and for RoCE whether UDP port 4791 gets through",
	Err:    syscall.ETIMEDOUT,
}

var (
	errAccepted = &config.Unavailable{Cause: "what serves that RDMA port is not sdpnet", Err: syscall.ECONNREFUSED}

	errIWARP = &config.Unavailable{
		Cause:  `the adapter is iWARP, which "tcp" never uses`,
		Remedy: `use the "rdma" network at both ends, or switch the card to RoCE`,
		Err:    syscall.ENODEV,
	}
)

func unresolved(err error) error {
	if errors.Is(err, syscall.EACCES) {
		return Explain("resolving the peer's address", err)
	}
	if errors.Is(err, syscall.ENODEV) {
		return noAdapter("the route to the peer", err)
	}
	if errors.Is(err, syscall.ETIMEDOUT) {
		err = syscall.EHOSTUNREACH // no neighbour answered, which TCP reports so
	}
	return &config.Unavailable{Cause: "RDMA found no path to the peer", Remedy: "check the route, and the ports: rdma link", Err: err}
}

func noAdapter(what string, err error) error {
	if other := cmp.Or(shortOfDescriptors(), deniedDevice()); other != nil {
		return other
	}
	return &config.Unavailable{
		Cause:  "no RDMA adapter serves " + what,
		Remedy: "use an address that `sdpcat devices` lists",
		Err:    err,
	}
}

func portTaken(addr netip.AddrPort) error {
	return &config.Unavailable{
		Cause:  fmt.Sprintf("RDMA port %d is taken", addr.Port()),
		Remedy: "find its holder: rdma resource show cm_id",
		Err:    syscall.EADDRINUSE,
	}
}

// ErrLoopback says why a loopback address is neither served nor dialed: the kernel
// takes it for a wildcard, which would let other hosts in.
var ErrLoopback error = &config.Unavailable{
	Cause:  "loopback addresses are not served over RDMA",
	Remedy: "use an address that `sdpcat devices` lists",
}
