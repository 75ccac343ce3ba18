package sdp

import "github.com/sdpnet/sdpnet/internal/link"

// The credits needed to send. The package comment says why they are safe.
const (
	dataCredits    = 4
	controlCredits = 2
	closedWindow   = dataCredits - 1

	spareBuffers = 2 // never advertised: for DisConn and AbortConn
	minCredits   = link.MinBuffers - spareBuffers
)

// window is the sequence and credit state of both directions. Credits are kept
// as limits in sequence space, which wraps.
type window struct {
	sent  uint32 // the last seq that we sent
	acked uint32 // the last of those that the peer has seen
	limit uint32 // the last seq that we may send

	received uint32 // the last seq that we received
	granted  uint32 // the last seq that the peer may send

	finSeq     uint32 // of our DisConn
	finUnacked bool

	// The credits that each end keeps back for notes.
	kept, peerKept int

	full, peerFull int // the credit that each end offers when no buffer is in use
}

func newWindow(ours, theirs uint16) window {
	return window{limit: uint32(theirs), granted: uint32(ours), full: int(ours), peerFull: int(theirs)}
}

func (w *window) credits() int     { return int(int32(w.limit-w.sent)) - w.kept }
func (w *window) peerCredits() int { return int(int32(w.granted-w.received)) - w.peerKept }

// mayBeHeld is the most of our messages up to seq that the peer may not have released.
func (w *window) mayBeHeld(seq uint32) int {
	return max(w.peerFull-int(w.limit-w.acked), 0) + max(int(int32(seq-w.acked)), 0)
}

// stamp numbers the next message and lets it offer up to offer buffers. A grant
// is never taken back.
func (w *window) stamp(id mid, length, offer int) header {
	bufs := min(max(offer, w.peerCredits()+w.peerKept), w.full)
	w.granted = w.received + uint32(bufs)
	w.sent++
	if id == midDisConn {
		w.finSeq, w.finUnacked = w.sent, true
		w.limit++
	}
	return header{id, uint16(bufs), uint32(length), serial{w.sent, w.received}}
}

// accept checks the numbers in a received header and applies them.
func (w *window) accept(h header) error {
	if h.seq != w.received+1 {
		return violation("sequence number", h.seq, w.received+1)
	}
	if h.ack-w.acked > w.sent-w.acked {
		return violation("acknowledged sequence number", h.ack, w.sent)
	}
	need := 1
	switch {
	case h.mid == midDisConn || h.mid == midAbortConn:
		w.granted++
	case h.mid == midData && h.length > headerLen, h.mid == midSrcAvail:
		need = dataCredits
	case h.mid == midNote:
		need -= w.peerKept
	}
	if w.peerCredits() < need {
		return violation("credit", w.peerCredits(), need)
	}
	w.received = h.seq
	w.acked = h.ack
	w.limit = h.ack + uint32(h.bufs)
	if w.finUnacked {
		// A grant made before our DisConn arrived does not pay for it.
		if w.finUnacked = int32(w.finSeq-h.ack) > 0; w.finUnacked {
			w.limit++
		}
	}
	return nil
}

// mayNeedUpdate is a cheap test that needUpdate implies.
func (w *window) mayNeedUpdate() bool {
	return w.peerCredits() <= max(w.full-w.full/2, closedWindow)
}

// needUpdate reports whether a message should be sent only to offer buffers.
// While holding, more buffers are about to come free, so a small gain can wait.
func (w *window) needUpdate(offer int, holding bool) bool {
	left := w.peerCredits()
	gain := min(offer, w.full) - w.peerKept - left
	switch {
	case gain < 2:
		return false
	case gain >= w.full/2, left < controlCredits:
		return true
	}
	return left < dataCredits && !holding
}
