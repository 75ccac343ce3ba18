package physreg

import (
	"context"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// A registration of this size runs on a goroutine of its own, so that its
	// caller can give up.
	backgroundSize = 1 << 20

	remoteAccess = verbs.RemoteRead | verbs.RemoteWrite
)

var (
	// transientBytes is what regions outside the cache hold. They may have a
	// quarter of the limit, and the cache another: connections need the rest.
	transientBytes atomic.Int64

	// deferred has a place for each deregistration that runs in the background.
	deferred = make(chan struct{}, 4)
)

// Region is a caller's buffer, registered for one transfer.
type Region struct {
	bytes []byte
	reg   registration
	entry *entry // the cache's, if reg is that one's

	domain *Domain
	remote bool
	pinner runtime.Pinner
}

// Register makes a region of b, which may be any memory: passing it here moves
// it off the stack, and it is held in place until it is deregistered.
//
// If b is part of a [Buffer] and access is not remote, the registration comes
// from the cache. Nothing else is ever cached, since other memory can be given
// new pages without our knowing.
//
// If ctx ends first, the registration is undone in the background. One with
// remote access is waited for, so that no key to b outlives the call.
func (d *Domain) Register(ctx context.Context, b []byte, access verbs.Access) (*Region, error) {
	return d.newRegion(ctx, b, access, false)
}

// RegisterExactly is Register for a device that checks the bounds of a window's
// region only. It caches b by itself, and not the whole of its Buffer.
func (d *Domain) RegisterExactly(ctx context.Context, b []byte, access verbs.Access) (*Region, error) {
	return d.newRegion(ctx, b, access, true)
}

func (d *Domain) newRegion(ctx context.Context, b []byte, access verbs.Access, exact bool) (*Region, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r := &Region{bytes: b, domain: d, remote: access&remoteAccess != 0}
	if !r.remote {
		if r.entry = cache.acquire(d, b, access|verbs.LocalWrite, exact); r.entry != nil {
			return r.fromCache(ctx)
		}
	}
	if transientBytes.Add(int64(len(b))) > Limit()/4 {
		transientBytes.Add(-int64(len(b)))
		return nil, os.NewSyscallError("ibv_reg_mr", syscall.ENOMEM)
	}
	d.live.Add(1)
	if len(b) < backgroundSize || r.remote {
		return r.orError(r.pin(access))
	}
	result := make(chan error)
	go func() {
		err := r.pin(access)
		select {
		case result <- err:
		case <-ctx.Done():
			if err == nil {
				r.unpin()
			}
		}
	}()
	select {
	case err := <-result:
		return r.orError(err)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (r *Region) orError(err error) (*Region, error) {
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Region) fromCache(ctx context.Context) (*Region, error) {
	var err error
	select {
	case <-r.entry.ready:
		r.reg, err = r.entry.reg, r.entry.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		cache.release(r.entry)
	}
	return r.orError(err)
}

func (r *Region) pin(access verbs.Access) (err error) {
	r.pinner.Pin(&r.bytes[0])
	if r.reg, err = r.domain.register(r.bytes, access); err != nil {
		r.forget()
	}
	return err
}

func (r *Region) unpin() {
	_ = r.reg.deregister() // fails only if a window is still bound
	r.forget()
}

func (r *Region) forget() {
	r.pinner.Unpin()
	transientBytes.Add(-int64(len(r.bytes)))
	r.domain.live.Done()
}

// LKey returns the key for our own requests on the buffer.
func (r *Region) LKey() verbs.LKey { return r.reg.mr.LKey }

// RKey returns the key of a region that has remote access.
func (r *Region) RKey() verbs.RKey { return r.reg.mr.RKey }

// Release ends the region, on which no request may be posted and no window
// bound. Remote access ends before it returns; the rest may happen later.
func (r *Region) Release() {
	if r.entry == nil && !r.remote {
		select {
		case deferred <- struct{}{}:
			go func() {
				r.unpin()
				<-deferred
			}()
			return
		default:
		}
	}
	r.ReleaseNow()
}

// ReleaseNow is Release with nothing left for later.
func (r *Region) ReleaseNow() {
	if r.entry != nil {
		cache.release(r.entry)
	} else {
		r.unpin()
	}
}
