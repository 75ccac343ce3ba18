package rdma

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

const (
	maxRegion = 16 << 20

	// A Move is at most movePieces requests of at most maxPiece bytes: enough to
	// keep the wire busy, and little to wait for when the call is cancelled.
	maxPiece   = 1 << 20
	movePieces = 4

	// flushWait bounds the wait for a halted queue pair's last completions, which
	// some devices lose.
	flushWait = time.Second
)

// NoWindows makes new links behave as on a device without memory windows. It is
// for tests of that fallback.
var NoWindows atomic.Bool

var errRevoked = fmt.Errorf("%w: a zero-copy transfer was cut off", syscall.ECONNRESET)

var _ link.Direct = (*Link)(nil)

// directState is a link's part in zero copy.
type directState struct {
	abilities link.Abilities
	windowed  bool

	pieceOnce sync.Once
	piece     int

	// For LetRead and LetWrite. Each belongs to the call that has that region.
	windows [2]*physreg.Window

	// A spin also ends when the request that was out at its start has succeeded.
	// The first of each pair is under the engine's lock, and the second the spinner's.
	lastOp, spinOp uint32
	opOut, spinOut bool

	failedOp atomic.Uint64 // the ID of the last request of PostOps that failed
}

func (d *directState) start(w *workspace, mode config.ZeroCopy) {
	attr := &w.dev.Attr
	// Invalidating a window that is not bound crashes Soft-RoCE's kernel, and a
	// peer can ask for that. So there, windows exist only for a program that has
	// asked for zero copy.
	d.windowed = attr.Windows && !NoWindows.Load() && mode != config.ZeroCopyOff &&
		(!attr.Software || mode != config.ZeroCopyAuto) && w.tried().windows
	d.abilities = link.Abilities{
		// iWARP needs the target of a read to be open to the peer's writes.
		Read:      attr.MaxReadsSent > 0 && attr.MaxReadsServed > 0 && !attr.IWARP,
		Revoke:    d.windowed && w.tried().sendInvalidate,
		Software:  attr.Software,
		MaxRegion: int(min(maxRegion, uint64(physreg.Limit()/16), attr.MaxMRSize)),
	}
}

// Abilities implements link.Direct.
func (l *Link) Abilities() link.Abilities { return l.direct.abilities }

// Cached implements link.Direct. Without windows, one end of every transfer has
// to register, whatever its memory.
func (l *Link) Cached(b []byte) bool { return l.direct.windowed && physreg.Owned(b) }

// Register implements link.Direct.
func (l *Link) Register(ctx context.Context, b []byte, use link.Use) (_ link.Region, err error) {
	d, r := &l.direct, &region{l: l, use: use, bytes: b}
	d.pieceOnce.Do(l.findPieceSize)

	var access verbs.Access
	switch use {
	case link.LetRead:
		r.grant = verbs.RemoteRead
	case link.LetWrite:
		r.grant, access = verbs.RemoteWrite, verbs.LocalWrite
	case link.Pull:
		access = verbs.LocalWrite
	}
	switch {
	case !d.windowed:
		access |= r.grant
	case r.grant != 0:
		if d.windows[use] == nil {
			if d.windows[use], err = calls.newWindow(l.work.domain); err != nil {
				return nil, err
			}
		}
		r.window = d.windows[use]
		access |= verbs.WindowBind
	case physreg.Owned(b):
		access |= verbs.WindowBind // so that every use shares one registration
	}
	register := l.work.domain.Register
	if r.window != nil && d.abilities.Software {
		register = l.work.domain.RegisterExactly // Soft-RoCE ignores a window's bounds
	}
	if r.mem, err = register(ctx, b, access); err != nil {
		return nil, err
	}
	return r, nil
}

func (l *Link) watchOp() {
	d := &l.direct
	d.opOut = d.opOut && !l.Completed(d.lastOp)
	d.spinOp, d.spinOut = d.lastOp, d.opOut
}

func (l *Link) watchedOpDone() bool { return l.direct.spinOut && l.Completed(l.direct.spinOp) }

func (l *Link) findPieceSize() {
	l.direct.piece = maxPiece
	if port, err := l.work.dev.Context.QueryPort(l.ep.Port()); err == nil && port.MaxMessage > 0 {
		l.direct.piece = int(min(port.MaxMessage, maxPiece))
	}
}

// freeWindows comes before the queue pair is destroyed.
func (d *directState) freeWindows() {
	for i, w := range d.windows {
		if w != nil {
			w.Free()
			d.windows[i] = nil
		}
	}
}

// region is a link.Region. The peer reaches it through window, or if there is
// none through a key of mem's own.
type region struct {
	l      *Link
	use    link.Use
	grant  verbs.Access
	bytes  []byte
	mem    *physreg.Region
	window *physreg.Window

	last   uint32 // the last request that must be waited for
	posted bool
}

func (r *region) post(ops ...verbs.SendWR) bool {
	seq, ok := r.l.PostOps(ops...)
	if ok {
		r.last, r.posted = seq, true
		r.l.direct.lastOp, r.l.direct.opOut = seq, true
	}
	return ok
}

func (r *region) Expose() (link.Span, bool) {
	span := link.Span{Key: link.Key(r.mem.RKey()), Addr: verbs.Address(r.bytes), Len: len(r.bytes)}
	if r.window == nil {
		return span, true
	}
	bind := r.window.Bind(r.mem, r.grant)
	span.Key = link.Key(bind.RKey)
	return span, r.l.queueOp(bind)
}

func (r *region) Revoke() bool { return r.window == nil || r.post(r.window.Invalidate()) }

func (r *region) Move(offset int, s link.Span) int {
	l, local := r.l, r.bytes[offset:][:s.Len]
	op, most := verbs.OpWrite, movePieces
	if r.use == link.Pull {
		op, most = verbs.OpRead, min(max(l.ep.Reads(), 1), movePieces)
	}
	ops, n := make([]verbs.SendWR, 0, movePieces), 0
	for n < len(local) && len(ops) < most {
		k := min(len(local)-n, l.direct.piece)
		ops = append(ops, verbs.SendWR{
			Op: op, Addr: verbs.Address(local[n:]), Len: uint32(k), LKey: r.mem.LKey(),
			RemoteAddr: s.Addr + uint64(n), RKey: verbs.RKey(s.Key),
		})
		n += k
	}
	if !r.post(ops...) {
		return 0
	}
	return n
}

func (r *region) Busy() bool { return r.posted && !r.l.Completed(r.last) }

func (r *region) Release(exposed bool) {
	if !exposed && !r.Busy() {
		r.mem.Release()
		return
	}
	// Only a queue pair that has stopped is sure to leave the buffer alone.
	l := r.l
	l.fail(errRevoked)
	l.life.Lock()
	l.halt()
	for start := time.Now(); r.Busy() && !r.flushed() && time.Since(start) < flushWait; l.cq.drain() {
		time.Sleep(100 * time.Microsecond)
	}
	l.life.Unlock()
	if r.window != nil {
		l.mu.Lock() // a flush that began before the failure may be posting its bind
		r.window.Free()
		l.mu.Unlock()
		l.direct.windows[r.use] = nil
	}
	r.mem.ReleaseNow()
}

func (r *region) flushed() bool {
	id := r.l.direct.failedOp.Load()
	return id != 0 && int32(uint32(id)-r.last) >= 0
}

// queueOp is PostOps for a request that nobody waits for. It leaves with the next
// message, in the same call to the device.
func (l *Link) queueOp(op verbs.SendWR) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.tx
	if done := t.done.Load(); t.queued-done >= messageSlots || l.cause.Load() != nil {
		l.refuse(done)
		return false
	}
	op.ID = kindSend
	t.enqueue(op)
	return true
}
