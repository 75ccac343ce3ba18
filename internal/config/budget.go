package config

import (
	"sync"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	budgetVariable     = "SDPNET_BUFFER_MIB"
	rdmaBudgetVariable = "SDPNET_RDMA_BUFFER_MIB"
	defaultBudget      = 256 << 20
)

// Budget is how many bytes the process may hold for slow readers, beyond the least
// that each connection gets. It applies to unread bytes on the heap, and again to the
// shared-memory rings that the process writes.
func Budget() int64 {
	if bytes, ok := chosenBudget(); ok {
		return bytes
	}
	return min(defaultBudget, host.MemoryLimits().Bytes/16)
}

var chosenBudget = sync.OnceValues(func() (int64, bool) { return lookUp(budgetVariable).mebibytes() })

// RDMABudget returns the bytes that each adapter may pin for larger messages, if the
// environment says.
func RDMABudget() (bytes int64, set bool) { return lookUp(rdmaBudgetVariable).mebibytes() }
