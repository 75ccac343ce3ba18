// Package stream is an anchored stream: one that starts on a TCP connection, its
// anchor, moves up to a link when that pays, and moves down again when it must.
// The bytes that it puts on either are in docs/protocol.md.
//
// # Legs
//
// A [Pairing] finds the other end and makes a link to it. The stream's time on one
// link is a leg, and there is one leg at a time. Each direction uses a leg at most
// once, and moves by itself:
//
//	reader: Ready       "I look for your move before I believe the anchor."
//	writer: Up(offset)  "My bytes on the anchor end here, and go on in the link."
//
// Shared memory loses nothing, so there the end of a direction on the link means
// "go on with the anchor", and the anchor gives the real end of file or reset.
//
// A link to another host can lose what is in flight. There the writer keeps its
// bytes until the peer has acknowledged them, and sends the rest again on the
// anchor if the link ends; the reader skips what it has had. The end of a direction
// on such a link is the end of the stream, and the anchor's FIN waits until that
// has been acknowledged or sent again.
//
// # Locks
//
// In order: rmu (a whole Read), wmu (a whole Write), turn (one step of sending,
// also in the background), gate, mu, and then the engine's locks. Only the first
// four are held while waiting. The engine calls back on a goroutine of its own.
//
// # Trust
//
// A link counts for nothing until its peer has been shown to hold the anchor's
// other end: by the kernel, or by a secret that the acceptor sent on the anchor.
// After that the peer can garble its own stream, as it could on TCP, but it can
// make us keep no more than maxKept bytes.
package stream
