package shm

// A writer fills its cells in order, and goes round. But at the last cell of each lap
// it may rewind: if the peer has released everything, the message goes in cell 0
// instead. So a conversation stays on one warm page, and only a stream takes them all.
const (
	lapCells = 32

	// A stamp has 32 bits of the message's number, so no cell may lie unwritten for
	// that long. The last messages of each rewindPeriod go once round all of them.
	rewindPeriod = 1 << 26
)

func mayRewind(index uint32) bool { return index%lapCells == lapCells-1 }

// outIndex returns the cell of a message that the peer has not released, or of the next.
func (l *Link) outIndex(number uint32) uint32 { return (number - l.outBase) % cellCount }

// inIndex returns the cell of the next message, unless the peer rewinds.
func (l *Link) inIndex() uint32 { return (l.received - l.inBase) % cellCount }

// conversing reports whether the link has lately had an answer. A stream's cells are
// hardly ever all released, and asking would cost it a cache miss.
func (l *Link) conversing() bool { return l.sentInARow <= longestQuestion }

func (l *Link) rewindIfEmpty() {
	if !l.conversing() || l.sent%rewindPeriod >= rewindPeriod-cellCount || l.peerReleased.Load() != l.sent || l.keepsSent() {
		return
	}
	if l.outIndex(l.sent) >= cellsPerPage {
		l.enterCellPage()
	}
	l.outBase = l.sent
}

// enterCellPage counts a page of cells that the next message may be the first to touch.
func (l *Link) enterCellPage() {
	if l.usage.cellPages < cellCount/cellsPerPage-1 {
		l.usage.cellPages++
		l.touched()
	}
}

// find returns the cell of the message that is due at index, or nil if it has not come.
func (l *Link) find(number, index uint32) *cell {
	stamp := l.stamp | uint64(number)
	if c := &l.in[index]; c.stamp.Load() == stamp {
		return c
	}
	if c := &l.in[0]; mayRewind(index) && c.stamp.Load() == stamp {
		return c
	}
	return nil
}
