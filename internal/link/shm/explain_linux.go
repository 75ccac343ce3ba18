package shm

import (
	"context"
	"errors"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
)

// RendezvousName is the abstract Unix socket at which the listening TCP socket
// that has the given inode takes direct dials.
func RendezvousName(inode uint32) string { return "@sdpnet/" + strconv.FormatUint(uint64(inode), 10) }

// The reasons why an address has no shared memory.
var (
	ErrZone = &config.Unavailable{
		Cause:  "shared memory does not serve link-local addresses",
		Remedy: "dial a loopback or global address",
	}
	ErrNotLocal = &config.Unavailable{Cause: "the address is not this host's"}

	ErrPlainListener = &config.Unavailable{
		Cause:  "the listener does not offer shared memory",
		Remedy: "check whether the server uses sdpnet, and why it has no shared memory: sdpcat ls -v",
		Err:    unix.ECONNREFUSED,
	}
)

// Explain gives a failure to set up shared memory its cause and remedy.
func Explain(err error) error {
	_, explained := errors.AsType[*config.Unavailable](err)
	_, refused := errors.AsType[config.Refusal](err)
	if err == nil || explained || refused || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	u := &config.Unavailable{Cause: "cannot set up shared memory", Err: err}
	switch {
	case errors.Is(err, unix.ETIMEDOUT):
		u.Cause, u.Remedy = "the listener did not answer in time", "check whether it is stopped, busy or out of descriptors"
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ETOOMANYREFS):
		u.Cause, u.Remedy = "out of file descriptors", "raise the limit with ulimit -n"
	case errors.Is(err, unix.ENOMEM):
		u.Cause, u.Remedy = "out of memory or address space", "check ulimit -v, the memory limit, and sysctl vm.max_map_count"
	case errors.Is(err, unix.EFBIG):
		u.Cause, u.Remedy = "the file size limit is below a segment's size", "raise it with ulimit -f"
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES), errors.Is(err, unix.ENOSYS), errors.Is(err, unix.EAFNOSUPPORT):
		u.Remedy = "check that the seccomp or security profile allows memfd_create, and Unix and netlink sockets"
	}
	return u
}
