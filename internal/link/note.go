package link

// Note is a message between the two ends of an anchored stream.
type Note struct {
	Kind   uint8
	Offset uint64
	Data   [32]byte
}

// The kinds below these belong to the pairing. Package move says what each of these means.
const (
	NoteReady = 16 + iota
	NoteRecall
	NoteUp
	NoteDown
	NoteBack
	NoteYield

	// NoteShut comes before a FIN that is no sign of its sender's death.
	NoteShut
)

// Down returns that note. If it counts as a recall, the first byte of its Data is 1.
func Down(reason uint64, recalls bool) Note {
	n := Note{Kind: NoteDown, Offset: reason}
	if recalls {
		n.Data[0] = 1
	}
	return n
}
