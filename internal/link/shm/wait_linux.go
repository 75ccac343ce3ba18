package shm

import (
	"github.com/sdpnet/sdpnet/internal/cpu"
	"github.com/sdpnet/sdpnet/internal/link"
)

// watch is a private copy of the cursors that a waiter needs.
type watch struct {
	want     link.Want
	received uint32
	cell     uint32
	tailSeen uint32
}

// The bits of Link.awaited.
const (
	awaitedEvent  = 1 << iota // someone waits to be notified
	awaitedAnswer             // for the answer to what this end has just sent
	awaitedDial               // for the listener's answer to a dial

	awaitedCellShift = iota // the rest is the cell in which the next message will come
)

// longestQuestion is the most messages in a row after which a link still expects an
// answer. More than that are a stream.
const longestQuestion = 8

func (l *Link) watch(w link.Want) watch { return watch{w, l.received, l.inIndex(), l.tailSeen} }

func (l *Link) ready(w watch) bool {
	return w.want&link.Message != 0 && l.find(w.received, w.cell) != nil ||
		w.want&link.Room != 0 && l.peerReleased.Load() != w.tailSeen ||
		l.ended()
}

// PrepareSpin implements link.Link.
func (l *Link) PrepareSpin(w link.Want) bool {
	if !l.spinner.Begin() {
		return false
	}
	l.spinFor, l.flowing = l.watch(w), l.sentInARow == 0
	if l.awaited.Load() == 0 {
		l.disarm()
	}
	return true
}

// streamPauses is about a microsecond.
const streamPauses = 32

// Spin implements link.Link.
func (l *Link) Spin() {
	next := l.in[l.spinFor.cell].first()
	if l.flowing {
		// Each look takes the cell from a writer that is about to fill it. Let a
		// stream get ahead, and read it in a batch.
		for range streamPauses {
			cpu.Pause()
		}
	}
	l.spinner.Spin(func() bool {
		// Fetch the cell's second line beside the first, not after it.
		cpu.PrefetchRead(next)
		return l.ready(l.spinFor)
	})
}

// SpinAgain implements link.LongSpinner.
func (l *Link) SpinAgain() bool { return l.spinner.Again() }

// Arm implements link.Link.
func (l *Link) Arm(w link.Want) bool {
	var bits uint32
	awaited := l.inIndex()<<awaitedCellShift | awaitedEvent
	if w&link.Message != 0 {
		bits |= armMessage
	}
	if w&link.Room != 0 {
		bits |= armRoom
		l.ring.slept = true
		// A writer that sleeps is woken for a batch, and not for each message.
		l.ours.roomAt.Store(l.tailSeen + max((l.sent-l.tailSeen)*3/4, 1))
	} else if l.sentInARow > 0 && l.sentInARow <= longestQuestion {
		awaited |= awaitedAnswer
	}
	l.awaited.Store(awaited)
	if l.ours.armed.Load()&bits != bits {
		l.ours.armed.Or(bits)
	}
	if l.ready(l.watch(w)) {
		return false
	}
	l.entry.Expect()
	l.passRelay()
	return true
}

// expectAnswer follows a Commit, for a reader that was parked before it.
func (l *Link) expectAnswer(awaited uint32) {
	if l.sentInARow == 1 {
		l.awaited.CompareAndSwap(awaited, awaited|awaitedAnswer)
	}
	l.entry.Expect()
}
