package rdmacm

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// verdictLife is how long a host that had no RDMA is taken to have none.
const verdictLife = time.Second

var manager struct {
	usable  atomic.Bool // the sentinels' channel is open
	verdict atomic.Pointer[verdict]

	// mu guards the channels' fields. It is held from the fetching of an event until
	// its endpoint is found, so that an ID's address cannot be reused in between.
	mu       sync.Mutex
	channels map[Scope]*channel
}

type verdict struct {
	err error
	at  time.Time
}

// Check returns why this process cannot use RDMA at all, or nil. It is cheap.
func Check() error {
	if err := checkHost(); err != nil {
		return err
	}
	if credentialsChanged() {
		return ErrCredentials
	}
	return nil
}

func checkHost() error {
	if manager.usable.Load() {
		return nil
	}
	if v := manager.verdict.Load(); v != nil && time.Since(v.at).Abs() < verdictLife {
		return v.err
	}
	manager.mu.Lock()
	defer manager.mu.Unlock()
	if manager.usable.Load() {
		return nil
	}
	err := openManager()
	if err != nil && !errors.Is(err, syscall.EMFILE) {
		manager.verdict.Store(&verdict{err, time.Now()})
	}
	return err
}

func openManager() (err error) {
	if verbs.Built && !hasDevice() {
		return errNoDevice // without the cost of loading the libraries
	}
	if err := LoadLibraries(); err != nil {
		return err
	}
	if sentinels.channel, sentinels.fd, err = verbs.CreateEventChannel(); err != nil {
		return explainChannel(err)
	}
	_ = unix.SetNonblock(sentinels.fd, true) // fails only for a bad descriptor
	manager.channels = map[Scope]*channel{}
	manager.usable.Store(true)
	return nil
}
