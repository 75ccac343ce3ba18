package rdmacm

import (
	"os"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
)

// ErrCredentials is the end of RDMA in a process that has called Setuid or the like.
// The kernel serves an RDMA descriptor only to the very credentials that opened it,
// and such a call gives each thread a copy of its own, for good.
var ErrCredentials error = &config.Unavailable{
	Cause:  "the kernel refuses RDMA to a process that has changed its user or groups",
	Remedy: "start it as that user, as with User= and AmbientCapabilities= in its unit",
	Err:    syscall.EACCES,
}

var (
	firstIDs = currentIDs()
	refused  atomic.Bool // the kernel has refused us a descriptor of our own
)

func currentIDs() [4]int { return [...]int{os.Getuid(), os.Geteuid(), os.Getgid(), os.Getegid()} }

func credentialsChanged() bool { return refused.Load() || currentIDs() != firstIDs }
