package link

import "context"

// Direct is a link that can move bytes straight between the two applications'
// buffers. Its requests keep their place among the committed messages.
type Direct interface {
	// Abilities (unlocked) says what the device can do.
	Abilities() Abilities

	// Cached (unlocked) reports whether b is memory whose registration is kept.
	Cached(b []byte) bool

	// Register (unlocked) readies b for one transfer. At most one region of
	// LetRead or Push, and one of LetWrite or Pull, exist at a time. After an
	// error, which includes ctx's, the peer has no way to b.
	Register(ctx context.Context, b []byte, use Use) (Region, error)

	// CommitRevoking is Commit for a message that also revokes a key of the peer's.
	CommitRevoking(n int, key Key)

	// Revoked returns the key of ours that the message which Next has just lent
	// revoked, if it did.
	Revoked() (Key, bool)
}

// Abilities are the features of a Direct link. It can always write.
type Abilities struct {
	Read     bool // it makes and serves reads
	Revoke   bool // its keys can be revoked by a message, and its messages can revoke
	Software bool // the device is the processor, which copies anyway

	MaxRegion int // the most bytes that one transfer should register
}

// Use is what a transfer does with a buffer.
type Use uint8

// The uses of a Region.
const (
	LetRead  Use = iota // the peer reads it
	LetWrite            // the peer writes it
	Pull                // we fill it from the peer's memory
	Push                // we write it to the peer's memory
)

// Key opens a Span to the other end.
type Key uint32

// Span is memory that one end has opened to the other.
type Span struct {
	Key  Key
	Addr uint64
	Len  int
}

// After returns s less its first n bytes.
func (s Span) After(n int) Span { return Span{s.Key, s.Addr + uint64(n), s.Len - n} }

// Region is a buffer that is ready for one transfer. A method that finds no room
// for its requests does nothing, and the caller waits for Room. A request that
// fails ends the link at both ends.
type Region interface {
	// Expose opens exactly the region's bytes to the peer, for its Use only, by
	// the time that the next committed message arrives.
	Expose() (s Span, room bool)

	// Revoke starts to undo Expose.
	Revoke() (room bool)

	// Move starts to pull or push the bytes of s, or the first part of them, at
	// offset in the region. It returns how many, or 0 if there is no room.
	Move(offset int, s Span) int

	// Busy reports whether a Move or Revoke has yet to succeed. The handler is
	// notified when it has, armed or not.
	Busy() bool

	// Release (unlocked) is the last call, and comes before the link's Close.
	// After it, neither the device nor the peer touches the buffer. exposed says
	// that nobody has revoked its key. If the region is exposed or busy, Release
	// may end the link.
	Release(exposed bool)
}
