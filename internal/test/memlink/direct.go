package memlink

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
)

// errAccess ends a link on which a key was used beyond its grant.
var errAccess = fmt.Errorf("%w: remote access error", syscall.ECONNRESET)

// direct is the link.Direct of an end.
type direct struct{ e *end }

// region is a registered buffer. Requests touch it when they arrive, so one that
// the engine has not waited for changes a buffer that is the caller's again.
type region struct {
	e       *end
	bytes   []byte
	use     link.Use
	span    link.Span
	pending int
}

func (d direct) Abilities() link.Abilities { return *d.e.pair.cfg.Direct }

func (d direct) Cached(b []byte) bool {
	cached := d.e.pair.cfg.Cached
	return cached != nil && cached(b)
}

func (d direct) Register(ctx context.Context, b []byte, use link.Use) (link.Region, error) {
	e, p := d.e, d.e.pair
	p.mu.Lock()
	delay, fail := p.delay()+p.cfg.RegisterTime, p.mischief() || p.cfg.Unpinnable
	p.mu.Unlock()
	// Under synctest, a timer that is due at once can crash the race detector.
	if delay > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if fail {
		return nil, errors.New("no memory to pin")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	r := &region{e: e, bytes: b, use: use}
	if *r.slot() != nil || e.closed || len(b) == 0 || len(b) > p.cfg.Direct.MaxRegion {
		p.fault("a region of %d bytes is one too many, too late or of a bad size", len(b))
	}
	*r.slot() = r
	return r, nil
}

func (r *region) slot() **region {
	if r.use == link.LetRead || r.use == link.Push {
		return &r.e.regions[0]
	}
	return &r.e.regions[1]
}

func (d direct) CommitRevoking(n int, key link.Key) {
	d.e.enter("CommitRevoking")
	defer d.e.leave()
	if !d.e.pair.cfg.Direct.Revoke {
		d.e.pair.fault("CommitRevoking on a link that cannot")
	}
	d.e.commit(n, false, message{revokes: true, key: key})
}

func (d direct) Revoked() (link.Key, bool) {
	d.e.enter("Revoked")
	defer d.e.leave()
	m := d.e.lent[len(d.e.lent)-1]
	return m.key, m.revokes
}

// revoke takes a key back, or ends the link if it is not in force.
func (e *end) revoke(key link.Key) bool {
	if e.keys[key] == nil {
		e.pair.refuseAccess()
		return false
	}
	delete(e.keys, key)
	return true
}

func (p *Pair) refuseAccess() {
	p.accessErrors++
	p.sever(errAccess)
}

// AccessErrors counts the uses of a key that was not in force for those bytes.
func (p *Pair) AccessErrors() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accessErrors
}

func (r *region) Expose() (link.Span, bool) {
	e, p := r.e, r.e.pair
	e.enter("Expose")
	defer e.leave()
	if r.use != link.LetRead && r.use != link.LetWrite || r.span.Len > 0 {
		p.fault("Expose of the wrong region, or a second one")
	}
	if e.err != nil || e.refuse() {
		return link.Span{}, false
	}
	p.lastKey++
	r.span = link.Span{Key: p.lastKey, Addr: uint64(p.lastKey) << 32, Len: len(r.bytes)}
	e.keys[r.span.Key] = r
	return r.span, true
}

// request runs f at the peer, behind the messages sent so far. If it succeeds,
// the completion travels back by itself.
func (r *region) request(f func() bool) {
	e, p := r.e, r.e.pair
	r.pending++
	e.flush()
	e.post(func() {
		if e.err != nil || e.peer.closed || e.peer.err != nil || !f() {
			return
		}
		p.later(func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			if e.err == nil {
				r.pending--
				e.notify()
			}
		})
	})
}

func (r *region) Revoke() bool {
	e := r.e
	e.enter("Revoke")
	defer e.leave()
	if e.err != nil || e.refuse() {
		return false
	}
	r.request(func() bool { return e.revoke(r.span.Key) })
	return true
}

func (r *region) Move(offset int, s link.Span) int {
	e, p := r.e, r.e.pair
	e.enter("Move")
	defer e.leave()
	if r.use != link.Pull && r.use != link.Push || s.Len <= 0 || offset < 0 || offset+s.Len > len(r.bytes) {
		p.fault("Move of %d bytes at %d, in a region of %d for use %d", s.Len, offset, len(r.bytes), r.use)
		p.sever(errAccess)
	}
	if e.err != nil || e.refuse() {
		return 0
	}
	n := s.Len
	if p.cfg.Mischief > 0 && p.rng.IntN(2) == 0 {
		n = 1 + p.rng.IntN(n)
	}
	local := r.bytes[offset:][:n]
	r.request(func() bool {
		theirs := e.peer.keys[s.Key]
		if theirs == nil || (theirs.use == link.LetRead) != (r.use == link.Pull) ||
			n > theirs.span.Len || s.Addr-theirs.span.Addr > uint64(theirs.span.Len-n) {
			p.refuseAccess()
			return false
		}
		if far := theirs.bytes[s.Addr-theirs.span.Addr:][:n]; r.use == link.Pull {
			copy(local, far)
		} else {
			copy(far, local)
		}
		return true
	})
	return n
}

func (r *region) Busy() bool {
	r.e.enter("Busy")
	defer r.e.leave()
	return r.pending > 0
}

func (r *region) Release(exposed bool) {
	e, p := r.e, r.e.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	if e.keys[r.span.Key] != nil && !exposed {
		p.fault("a buffer went back to the caller with its key in force")
	}
	if exposed || r.pending > 0 {
		delete(e.keys, r.span.Key)
		p.sever(syscall.ECONNRESET)
	}
	*r.slot() = nil
}
