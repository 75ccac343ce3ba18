// Package memlink is a link between two ends in one process, made to test the
// protocol engine.
//
// It does the worst that package link allows, as a seed decides: it delays
// messages and notifications, refuses and shortens reservations, wakes for
// nothing, and breaks at a chosen step. It also holds the engine to its side of
// the contract, and reports as a fault
//
//   - a message for which the peer has no buffer, or too small a one;
//   - a write to a buffer that is no longer lent (a read finds poison);
//   - two calls at once that the engine's lock should have ordered;
//   - a call after Close, or a Close while a region is in use;
//   - more steps than any test needs, which is how a livelock shows.
//
// All waiting is on channels and timers, so in a testing/synctest bubble delays
// cost nothing and a lost wake-up is reported at once as a deadlock.
package memlink
