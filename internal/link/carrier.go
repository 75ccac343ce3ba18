package link

// Carrier is what the engine offers to an anchored stream, beyond the methods
// that every connection has. None of these waits.
type Carrier interface {
	// TryWrite sends all of p as one message, or reports false and sends nothing.
	TryWrite(p []byte) bool

	// SendNote sends n ahead of whatever is written later. It reports false if
	// there is no credit or room for it just now, or the link has ended.
	SendNote(n Note) bool

	// NextNote takes in what has arrived, and returns the oldest note.
	NextNote() (Note, bool)

	// State takes in what has arrived, and describes the link.
	State() CarrierState

	// Acked is the number of written bytes that the peer's engine has acknowledged.
	// It is kept only on a Remote link.
	Acked() uint64

	// AskForAck has the peer acknowledge everything that was written so far.
	AskForAck()

	// EndWrites is CloseWrite. goOn says that the program may still write, on the anchor.
	EndWrites(goOn bool)

	// Cut ends the link with err, unless it has ended, and gives it back. Bytes
	// that had arrived can still be read.
	Cut(err error)
}

// Note is a message between the two ends of an anchored stream, which the engine
// passes on without looking at it.
type Note struct {
	Kind   uint8
	Offset uint64
	Data   [32]byte
}

// CarrierState describes a link and the bytes on it.
type CarrierState struct {
	Unread bool // bytes have arrived that nobody has read
	EOF    bool // the peer has ended its direction, and nothing of that was lost

	// Settled says that the peer has acknowledged every byte, and the end of our
	// direction if we have ended it. It is kept only on a Remote link.
	Settled bool

	Gone bool  // no message will move again
	Err  error // why, unless the end was clean
}
