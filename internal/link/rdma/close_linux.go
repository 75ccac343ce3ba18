package rdma

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const (
	// Close waits closeWait for the peer's device to have the last message. The
	// link then goes on trying in the background, until orphanWait.
	closeWait  = 2 * time.Second
	orphanWait = 60 * time.Second

	// lastReceiveWait bounds the wait for the news that a queue pair will take no
	// more shared buffers. Not every driver sends it.
	lastReceiveWait = 100 * time.Millisecond
)

// The ID stays for this long after a disconnect that is not answered, since
// destroying it stops the resending. Tests change it.
var disconnectWait = 10 * time.Second

// ending is how far a link has gone in failing and closing.
type ending struct {
	cause   atomic.Pointer[error] // the first reason; nothing is posted afterwards
	ended   atomic.Bool           // no message will arrive any more
	evicted atomic.Bool           // the device wants the link's resources back

	closing     atomic.Bool
	lastReceive atomic.Bool
	wake        chan struct{} // says that a flag above, or tx.done, has changed
	held        io.Closer
	answered    bool // the request has been accepted, so there is a peer to disconnect

	// life is held while the queue pair changes state or is destroyed.
	life         sync.Mutex
	halted       bool
	disconnected bool // the peer has been told
	freed        bool
}

// Hold makes Close close c too.
func (l *Link) Hold(c io.Closer) { l.held = c }

// Over is closed when the connection manager reports the peer or the device gone.
func (l *Link) Over() <-chan struct{} { return l.ep.Over() }

func (l *Link) poke() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// fail ends the link, in the background. Any lock may be held.
func (l *Link) fail(cause error) {
	if l.cause.Load() == nil && l.cause.CompareAndSwap(nil, &cause) {
		go l.end()
	}
}

// failAfterDrain lets a waiting completion give a better reason first.
func (l *Link) failAfterDrain(cause error) {
	l.Poll()
	l.fail(cause)
}

// evict ends the link, and has the engine close it without the application.
func (l *Link) evict(cause error) {
	l.evicted.Store(true)
	l.fail(cause)
	if l.ended.Load() {
		go l.notify()
	}
}

func (l *Link) end() {
	l.life.Lock()
	if !l.freed {
		l.halt()
	}
	l.life.Unlock()
	l.ended.Store(true)
	l.poke()
	l.notify()
}

// halt stops the queue pair, tells the peer, and takes in what had arrived. The
// caller holds life.
func (l *Link) halt() {
	if l.halted {
		return
	}
	l.halted = true
	l.disconnect()
	if !l.disconnected || l.work.dev.Attr.IWARP {
		_ = l.qp.Fail() // otherwise Disconnect has done it
	}
	l.cq.drain()
}

// handle takes an asynchronous event of the link's queue pair.
func (l *Link) handle(kind verbs.AsyncType) {
	switch kind {
	case verbs.QPFatal:
		go l.failAfterDrain(errPairFailed)
	case verbs.QPRequestError, verbs.QPAccessError:
		l.fail(errBadAccess)
	case verbs.QPLastReceive:
		l.lastReceive.Store(true)
		l.poke()
	case verbs.CommEstablish:
		go func() {
			l.life.Lock()
			defer l.life.Unlock()
			if !l.freed {
				_ = l.ep.Establish() // fails if the handshake has caught up
			}
		}()
	}
}

// Close implements link.Link.
func (l *Link) Close(how link.End) {
	l.handler.Store(nil)
	l.disarm()
	if l.held != nil {
		defer l.held.Close()
	}
	if how == link.Abandon || l.cause.Load() != nil {
		go l.free()
		return
	}
	l.closing.Store(true)
	last := uint32(l.Seal())
	l.deliver(last, closeWait)
	go func() {
		l.deliver(last, orphanWait)
		l.free()
	}()
}

// deliver waits until the peer's device has the requests up to last.
func (l *Link) deliver(last uint32, limit time.Duration) {
	start := time.Now()
	l.await(func() bool { return l.Completed(last) || l.ended.Load() }, limit)
	if !l.work.dev.Attr.IWARP || !l.Completed(last) {
		return
	}
	// There, a completion says only that the buffer is free. A disconnect follows
	// the data down the TCP stream, and its answer is the proof.
	l.life.Lock()
	l.disconnect()
	l.life.Unlock()
	l.await(l.ended.Load, limit-time.Since(start))
}

// disconnect tells the peer, once. The caller holds life.
func (l *Link) disconnect() {
	l.disconnected = l.disconnected || l.ep.Disconnect() == nil
}

func (l *Link) await(done func() bool, limit time.Duration) {
	if done() {
		return
	}
	l.cq.park()
	defer l.cq.unpark()
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for !done() {
		select {
		case <-l.wake:
		case <-timer.C:
			return
		}
	}
}

func (l *Link) free() {
	closed := net.ErrClosed
	l.cause.CompareAndSwap(nil, &closed)
	l.life.Lock()
	l.halt()
	if l.rx.srq != nil && l.work.scope == 0 { // a bubble's clock would not end the wait
		l.await(l.lastReceive.Load, lastReceiveWait)
		l.cq.drain()
	}
	l.freed = true
	l.life.Unlock()
	l.dismantle()

	// An ID that is still asking must go at once: that withdraws its request.
	if l.disconnected && l.answered {
		select {
		case <-l.ep.Over():
		case <-time.After(disconnectWait):
		}
	}
	l.ep.Close()
}

// dismantle undoes as much of build as was done.
func (l *Link) dismantle() {
	l.mu.Lock()
	l.tx.stopped = true
	for _, t := range [...]*time.Timer{l.tx.keepAliveTimer, l.tx.trimTimer} {
		if t != nil {
			t.Stop()
		}
	}
	l.mu.Unlock()

	l.direct.freeWindows()
	if l.qp != 0 {
		l.cq.leave(l)
		l.ep.DetachQP()
		_ = l.qp.Destroy() // fails only if the device has gone
		l.pinned.set(&l.work.dev.Attr, 0)
	}
	if l.cq != nil {
		l.cq.unclaim()
	}
	l.rx.growing.Wait()
	if l.tx.held > 0 {
		l.mu.Lock()
		l.tx.free(l.work.pool)
		l.rx.free(l.work.pool)
		retire(l.count)
		l.count = Counters{}
		l.mu.Unlock()
	}
	l.work.leave()
}
