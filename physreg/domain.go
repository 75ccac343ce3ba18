package physreg

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

var totals struct {
	pinned        atomic.Int64
	registrations atomic.Uint64
}

// Totals returns the bytes that the process has pinned now, and the number of
// registrations that it has ever made.
func Totals() (pinned int64, registrations uint64) {
	return totals.pinned.Load() + verbs.QueueBytes.Load(), totals.registrations.Load()
}

// Domain is a protection domain: keys made in it work on its queue pairs only.
type Domain struct {
	pd   verbs.PD
	live sync.WaitGroup // regions and cache entries, until they are deregistered
}

// NewDomain makes a domain on an open device.
func NewDomain(device verbs.Context) (*Domain, error) {
	pd, err := device.AllocPD()
	if err != nil {
		return nil, os.NewSyscallError("ibv_alloc_pd", err)
	}
	return &Domain{pd: pd}, nil
}

// PD returns the handle with which to make queues.
func (d *Domain) PD() verbs.PD { return d.pd }

// Close frees the domain, once everything in it has been freed.
// It waits for what is still being registered or deregistered in the background.
func (d *Domain) Close() error {
	cache.dropAll(func(e *entry) bool { return e.domain == d })
	d.live.Wait()
	return os.NewSyscallError("ibv_dealloc_pd", d.pd.Dealloc())
}

// registration is a region that is counted in the totals.
type registration struct {
	mr     verbs.MR
	pinned int64
}

// register pins b. Past the memlock limit the error is ENOMEM.
func (d *Domain) register(b []byte, access verbs.Access) (registration, error) {
	page := uint64(os.Getpagesize())
	pinned := int64((verbs.Address(b)%page + uint64(len(b)) + page - 1) / page * page)
	if held, _ := Totals(); held+pinned > Limit() {
		return registration{}, os.NewSyscallError("ibv_reg_mr", syscall.ENOMEM)
	}
	mr, err := d.pd.Register(b, access)
	if err != nil {
		return registration{}, os.NewSyscallError("ibv_reg_mr", err)
	}
	totals.pinned.Add(pinned)
	totals.registrations.Add(1)
	return registration{mr: mr, pinned: pinned}, nil
}

// deregister unpins the region. It fails if a window is still bound to it. The
// kernel has itself freed the regions of a device that was taken from us.
func (r registration) deregister() error {
	if err := r.mr.Deregister(); err != nil && !errors.Is(err, syscall.EIO) {
		return os.NewSyscallError("ibv_dereg_mr", err)
	}
	totals.pinned.Add(-r.pinned)
	return nil
}
