// Package stream is an anchored stream: one that starts on a TCP connection, its
// anchor, and uses a link as a cache in front of it. Package move decides where each
// byte goes. This package turns calls, notes and timers into that machine's events, and
// carries out its actions. The bytes that it puts on either path are in docs/protocol.md.
//
// A Read or Write of a direction that is settled on a link loads one atomic word and
// calls the engine, which refuses it if the word is stale. So does a stream that has no
// link, with the anchor. Every other call enters the machine.
//
// # Locks
//
// In order: rmu (a whole Read), wmu (a whole Write), mu, and then the engine's locks or
// the set of watched anchors. Only the first two are held while waiting. Whoever holds
// mu may try for either: the tasks that drop bytes are for rmu's holder alone, and a Read
// that was in the way does them as it ends. The engine calls back on a new goroutine.
//
// # Trust
//
// A [Pairing] attaches only a link whose peer has been shown to hold the anchor's other
// end. That peer can garble its own stream, as it could on TCP. It can make us keep no
// more than a link's worth of our own bytes.
package stream
