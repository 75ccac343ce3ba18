package move

// Event is something that has happened to one end. N is a count of bytes.
type Event struct {
	Kind Kind
	N    int
}

// Kind is the kind of an Event.
type Kind uint8

// The events of the sending direction.
const (
	Rose       Kind = iota // a Write has sent Up, as MayRise allowed
	Leave                  // the anchor is the better path for now
	Retract                // likewise, and the run's unread bytes are to go there first
	Stopped                // no Write uses the link, and its last N bytes may be lost; they are owed
	Confirmed              // the peer's end of the link has every note that was sent
	Fetched                // the run's last N bytes, which were unread, are here again; they are owed
	Impatient              // a call has waited too long for them, for the peer to want them, or for room
	Flushed                // the kernel has all that was owed
	Abandoned              // a Write has counted bytes that are still owed, and returned
	Pass                   // a Write begins on the anchor
	Passed                 // it has ended, after N bytes
	Bypassed               // the program has written or shut down through the descriptor, behind all its Writes
	Disordered             // it has written through the descriptor at a time that we do not know
	CloseWrite
	GotReady // N is zero unless the reader is raw
	GotRecall

	firstReceiving
)

// The events of the receiving direction.
const (
	Invited    = firstReceiving + iota // a Read has sent Ready, as MayInvite allowed; N is zero unless it is raw
	Recall                             // the program may use the descriptor, or an operator wants TCP
	Forsake                            // a raw reader wants only the anchor from now on
	Lay                                // bytes have lain on the link with no Read
	Overdue                            // the answer to a recall is late
	Stranded                           // they can no longer go back, and the program seems to wait on its descriptor
	Stirred                            // the anchor has a FIN, or bytes that come after the run
	TookAnchor                         // the program has read N bytes of the anchor
	TookLink                           // it has read bytes of the link
	Finished                           // see FinishRun
	Adopted                            // see Adopt
	SawHeader                          // the anchor's next N bytes are repeats; a negative N is a gap
	SawNoHeader
	Skipped     // see Skip
	AnchorEnded // it gives no more bytes
	GotUp       // N bytes of the anchor come first
	GotDown     // N is zero unless it counts as a recall
	GotBack     // the link's last N bytes come again on the anchor
	GotYield

	firstShared
)

// The events of both directions.
const (
	AttachedLocal = firstShared + iota
	AttachedRemote
	LinkFailed     // all that the link ever gives has arrived
	LinkParted     // likewise
	PeerDiedUnread // likewise, and the peer has died with some of our bytes unread
	Released       // the link has been given back, as MayRelease allowed
	Breached       // the peer has sent what the engine refuses
	AnchorFailed
	Close
	CloseWithHeir
	Tidied // a Close has done all that Next asks for and that needs no waiting
	GaveUp // it waits no longer
)

// Actions is a set of things to do, in the order of their bits.
type Actions uint16

// The actions. Where an event is named, it must follow.
const (
	StopWrites Actions = 1 << iota // Stopped
	SendDown                       // which says whether the sender TakesBack; Confirmed, unless the link ends
	Fetch                          // Fetched, unless the link ends
	SendBack                       // for the bytes that are owed; Confirmed, unless the link ends
	AddHeader                      // in front of the bytes that are owed
	DropOwed
	DropUnread // from the link; the anchor brings them again
	SendYield
	SendRecall
	SendFIN
	CutLink  // LinkFailed
	PartLink // LinkParted, or LinkFailed if the peer may not have heard
	Blame    // the error for Break is the peer's breach of the protocol
	Break    // reset the anchor once its bytes have been read, and give the program an error
	ResetAnchor
	CloseAnchor
)
