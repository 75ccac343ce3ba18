package config

import (
	"fmt"
	"os"
	"strconv"
	"sync"

	"github.com/sdpnet/sdpnet/internal/host"
)

const (
	budgetVariable = "SDPNET_BUFFER_MIB"
	defaultBudget  = 256 << 20
)

// Budget is how many bytes the process may hold for slow readers, beyond the least
// that each connection gets. It applies to unread bytes on the heap, and again to the
// shared-memory rings that the process writes.
func Budget() int64 {
	if bytes, _ := chosenBudget(); bytes >= 0 {
		return bytes
	}
	return min(defaultBudget, host.MemoryLimits().Bytes/8)
}

// CheckBudget returns an error if the environment sets a budget that makes no sense.
func CheckBudget() error {
	_, err := chosenBudget()
	return err
}

var chosenBudget = sync.OnceValues(func() (int64, error) { return parseBudget(os.Getenv(budgetVariable)) })

// parseBudget returns bytes, or -1 if the text sets no budget.
func parseBudget(text string) (int64, error) {
	if text == "" {
		return -1, nil
	}
	mib, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return -1, fmt.Errorf("%s is %q: use a whole number of MiB", budgetVariable, text)
	}
	return int64(mib) << 20, nil
}
