package shm

import (
	"sync/atomic"

	"github.com/sdpnet/sdpnet/internal/link"
)

// layout is the version of everything in this file, and of the trunk's handshake.
const layout = 3

const (
	lineSize = 64
	cellSize = 2 * lineSize

	// pageAlign is a multiple of every page size, so that rings can be given
	// back to the kernel apart from their neighbours.
	pageAlign = 64 << 10

	// A reader that works for a millisecond between Reads must find more small Writes
	// than TCP would have taken meanwhile.
	cellCount  = 512
	inlineSize = cellSize - 16
	bulkSize   = 256 << 10

	// A message in the bulk ring starts this far into a line, which aligns what
	// follows its 16-byte header.
	bulkSkew = lineSize - 16

	maxMessage = 16 + 32<<10

	// Each end has a few wide rings in a segment, which it lends to busy links.
	wideRings = 4
	wideSize  = 1 << 20
	wideShift = 24 // where a cell's length has the number of the wide ring, from 1

	slotsPerSegment = 64 // one word of the ready set
	maxSegments     = 512
)

// side indexes what each end owns.
type side int

const (
	dialer side = iota
	listener
)

func (s side) other() side { return 1 - s }

// segment is the whole of one memfd. Its header is used if it is the first of a lane.
type segment struct {
	header   trunkHeader
	_        [pageAlign/2 - headerSize]byte
	controls [slotsPerSegment]control
	_        [pageAlign/2 - slotsPerSegment*controlSize]byte
	cells    [slotsPerSegment][2][cellCount]cell // by writer
	bulk     [slotsPerSegment][2][bulkSize]byte  // by writer
	wide     [2][wideRings][wideSize]byte        // by writer
}

const (
	headerSize  = 2 * (cellSize + 8*maxSegments)
	controlSize = 4 * lineSize
)

type trunkHeader struct {
	sides [2]trunkSide
}

// trunkSide is how one lane of one end is called.
type trunkSide struct {
	// sleeping is set by its owner to ask for the doorbell, and cleared by the
	// peer that rings it.
	sleeping atomic.Uint32
	// announcement is written by the peer, in the first segment only. The dialer
	// reads it with Dialer.refusal, and the listener with Listener.segmentsSent.
	announcement atomic.Uint32
	// muffled, in the first segment only, is zero unless its owner has many links on the
	// direct bell. It then sets ringOnce, and the peer that rings swaps in rungOnce.
	muffled atomic.Uint32
	_       [cellSize - 12]byte
	// ready has a word for each of the lane's segments and a bit for each slot,
	// set by the peer and cleared by the owner.
	ready [maxSegments]atomic.Uint64
}

// control is a slot's shared state. The dialer resets it to open the slot.
type control struct {
	status   [2]status
	progress [2]progress
}

// status is the line that the peer reads with every message, so it rarely changes.
type status struct {
	armed  atomic.Uint32 // set by the owner; the peer clears armRoom and armDirect as it serves them
	ended  atomic.Uint32 // set by the owner when it lets go of the slot
	nudged atomic.Uint32 // set by the peer, cleared by the owner
	roomAt atomic.Uint32 // set by the owner: armRoom is not due before the peer has released this many
	phase  atomic.Uint64 // the listener's only; both ends swap it
	_      [lineSize - 24]byte
}

// progress is the line that its owner writes with every message, so it is rarely read.
type progress struct {
	released atomic.Uint32 // messages that the owner has finished with
	_        uint32
	mark     link.Mark     // the peer looks only when it is held up, or after the owner's death
	claim    atomic.Uint64 // both ends swap it
	_        [lineSize - 32]byte
}

// Bits of status.armed.
const (
	armMessage = 1 << iota
	armRoom
	armDirect
)

// Values of status.ended.
const (
	endedGracefully = 1
	endedByReset    = 2
)

// phase is the state of a slot's opening: generation<<32 | port<<16 |
// refusal<<8 | step. The generation tells a slot's uses apart, and is never 0.
type phase uint64

// The steps of a phase.
const (
	stepIdle = iota
	stepOpening
	stepAccepted
	stepRefused
)

func makePhase(generation uint32, port uint16, refusal, step uint8) phase {
	return phase(generation)<<32 | phase(port)<<16 | phase(refusal)<<8 | phase(step)
}

func (p phase) generation() uint32 { return uint32(p >> 32) }
func (p phase) port() uint16       { return uint16(p >> 16) }
func (p phase) refusal() uint8     { return uint8(p >> 8) }
func (p phase) step() uint8        { return uint8(p) }

// cell carries one message, or says where in the bulk ring it is.
type cell struct {
	stamp atomic.Uint64 // generation<<32 | message number; stored last
	// where is position<<32 | length. The position is that of the message in the
	// bulk ring, or for an inline message that of the next one. It wraps at 2^32.
	where  uint64
	inline [inlineSize]byte
}
