package config

import "sync/atomic"

// Moves says when an anchored stream changes its path. All but the first are for tests.
type Moves uint8

// The policies for moves.
const (
	MoveWhenLively Moves = iota
	MoveAtOnce
	MoveAtRandom // at once, and then to and fro at random; it needs [RandomMoves]
)

var moves atomic.Uint32

// SetMoves chooses the policy of the process's later dials and listeners: "eager",
// "random", or with any other name the ordinary one. Only tests call it.
func SetMoves(name string) {
	moves.Store(uint32(map[string]Moves{"eager": MoveAtOnce, "random": MoveAtRandom}[name]))
}
