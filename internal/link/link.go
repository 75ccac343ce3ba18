// Package link is the seam between the protocol engine and what carries its
// messages.
//
// A link is reliable, ordered and non-blocking, and keeps message boundaries.
// It lends its buffers, so that a byte is copied once on each side. It knows
// nothing of credits: the engine never sends more messages than the peer has
// buffers for.
//
// The engine holds its own lock around every method that is not marked
// "unlocked", so those never run at the same time and must not block. The peer
// may write to any buffer that a link lends, at any time.
package link

import (
	"sync/atomic"
	"time"
)

const (
	// MinRoom is the least that Reserve lends. Every control message fits.
	MinRoom = 64

	// MinBuffers is the least that Posted may report for an idle link.
	MinBuffers = 8
)

// Want says what a waiter is waiting for. The end of the link always counts.
type Want uint8

const (
	// Message waits until Next has something to return.
	Message Want = 1 << iota
	// Room waits until Reserve, which just returned nil, is worth a new try.
	Room
)

// Pressure says who is waiting for the engine to release messages.
type Pressure uint8

const (
	// Relaxed means that nobody is, as far as the link knows.
	Relaxed Pressure = iota
	// PeerWaiting means that the peer has called Nudge since the last Release.
	PeerWaiting
	// Urgent means that other connections or the device need the buffers.
	Urgent
)

// End says how a link is closed.
type End uint8

const (
	// Graceful delivers what was committed. A link that can tell its peer so
	// makes Next there end with io.EOF.
	Graceful End = iota
	// Reset delivers what was committed, and never ends with io.EOF.
	Reset
	// Abandon is Reset without any waiting: Close does not block.
	Abandon
)

// Handler receives a link's events.
type Handler interface {
	// Notify says that the link's state may have changed. It takes the engine's
	// lock, so a link calls it with none of its own locks held, and only from
	// its own goroutines or from an unlocked method. Spurious calls are
	// harmless, also after Close.
	Notify()
}

// Locker is a Handler that lets a link do housekeeping of its own.
type Locker interface {
	// WhileIdle calls f under the engine's lock, unless a reserved buffer is in
	// use or the link is being closed. The rules for calling it are Notify's.
	WhileIdle(f func())
}

// Link carries the messages of one connection.
type Link interface {
	// Start names the handler, once, and calls nothing yet. Afterwards the link
	// notifies it after an Arm, when it ends for a reason that needs its
	// resources back, and when the peer calls Nudge. A link that cannot see a
	// Nudge notifies for every batch of messages that no spinner is watching.
	Start(h Handler)

	// Reserve lends a buffer for the next message, of at most n bytes and at
	// least min(n, MinRoom). It returns nil if there is no room now or the link
	// has ended. A Reserve that is not committed is replaced by the next one.
	Reserve(n int) []byte

	// Commit sends the first n bytes of the reserved buffer. With more set, the
	// link may hold the message back until Flush, or a Commit without it.
	Commit(n int, more bool)

	// Flush sends what Commit held back. It leaves a reservation alone.
	Flush()

	// Next lends the next message that has arrived, or returns nil, nil. After
	// the last message of a link that has ended, it returns why: io.EOF if the
	// peer let go and nothing that it committed was lost, or else an error
	// that wraps a syscall.Errno such as ECONNRESET or ETIMEDOUT.
	Next() ([]byte, error)

	// Release gives back the n oldest messages that Next lent.
	Release(n int)

	// Posted counts the receive buffers that Next has not lent. They are all in
	// place by the time that the next committed message reaches the peer.
	Posted() int

	// RecvSize is the longest message that every posted buffer can take.
	RecvSize() int

	// Pressure reports whether anyone is waiting for a Release.
	Pressure() Pressure

	// Nudge tells the peer's engine that we are stuck until it acts, even if it
	// is not armed.
	Nudge()

	// PrepareSpin reports whether the caller should Spin before it sleeps. If
	// so, the caller must. The engine lets one goroutine spin at a time.
	PrepareSpin(w Want) bool

	// Spin (unlocked) busy-waits, for a bounded time, for what PrepareSpin named.
	Spin()

	// Arm asks for one Notify when w comes true, besides what it has been asked
	// already. It returns false, and need not notify, if w is true already.
	Arm(w Want) bool

	// Memory is the number of bytes of buffers that the link holds now.
	Memory() int

	// Close (unlocked) ends the link and frees it, perhaps in the background.
	// It is the last call, and no lent buffer is in use. It may wait a bounded
	// time for committed messages to reach the peer, but never once Next has
	// returned an error: then the caller may be inside Notify.
	Close(how End)
}

// Sleeper is a link on which a waiting goroutine can be woken by the peer
// directly, which saves the hop through Notify when nothing is polling.
type Sleeper interface {
	// PrepareSleep reports whether the caller should Sleep instead of calling
	// Arm. If so, the caller must.
	PrepareSleep(w Want) bool

	// Sleep (unlocked) blocks until w may be true, or Wake is called.
	Sleep()

	// Wake ends the Sleep that was prepared, even if it has not begun.
	Wake()
}

// LongSpinner is a link that may want to spin more than once for a message.
type LongSpinner interface {
	// SpinAgain reports whether to prepare another Spin, though no message has moved
	// since the last. It says so a bounded number of times.
	SpinAgain() bool
}

// ReadTracker is a link in shared memory, which can tell how much the peer has read.
type ReadTracker interface {
	// Claims are the words by which the two ends agree on what a raw reader has taken: ours,
	// and the peer's.
	Claims() (ours, theirs *atomic.Uint64)

	// SeeReleases has Room wait for a release that is later than this call.
	SeeReleases()

	// ReadMark is where the engine keeps its counts, until Close.
	ReadMark() *Mark

	// PeerMark returns the peer's counts. Once Next has returned an error, it also
	// reports whether the peer went without closing the link.
	PeerMark() (mark Mark, died bool)

	// Sent lends the message that was committed age messages before the last one. It is whole
	// unless the peer had released it before a later message of data, or while it was not needed
	// (see Trimmer). It may be nil.
	Sent(age int) []byte
}

// Mark counts the bytes that a program has read.
type Mark struct {
	Read      uint64 // from the link
	Elsewhere uint64 // from the anchor
}

// Trimmer is a link that gives its memory back by itself, through a Locker.
type Trimmer interface {
	// Anchor comes before Start, on a link of an anchored stream. A message that comes now and
	// then takes the anchor, so such a link gives up its last page too. It keeps what it has
	// sent, released or not, while needed says so under the engine's lock.
	Anchor(needed func() bool)
}

// Grower is a link whose receive buffers start small.
type Grower interface {
	// Grow asks for buffers of size bytes, and returns the size that it will
	// post from now on, which never shrinks. RecvSize reaches that once the
	// smaller buffers are used up. Zero means that the link is still getting
	// them: it will notify, and the same call must then be made again.
	Grow(size int) int
}

// Remote is a link to another host: messages cost enough to be worth
// coalescing, and the peer can vanish without a word.
type Remote interface {
	// SetKeepAlive probes the peer after each idle period, and ends the link
	// with ETIMEDOUT if it is gone. Zero turns the probes off.
	SetKeepAlive(idle time.Duration)

	// Seal is Flush, and returns a ticket for all that has been committed.
	Seal() Ticket

	// Reached reports whether the peer's host has the ticket's messages, and will give
	// them to Next there whatever happens to the link. If not, wait for Room. It may be
	// called after Close.
	Reached(t Ticket) bool

	// ReleaseNewest gives back the last message that Next lent, ahead of the others.
	ReleaseNewest()

	// Poll (unlocked) makes Next see every message that has reached this host. It may
	// be called after Close.
	Poll()

	// Fail ends the link in the background. Next gives err after the last message
	// that the peer can have had confirmed.
	Fail(err error)

	// Slowness (unlocked) is how many times slower than an ordinary server this host is.
	Slowness() int
}

// Ticket is a place in the order of a Remote link's sends.
type Ticket uint32
