//go:build !sdpnet_moves

package config

// RandomMoves says that this build can change a stream's path at random. That
// takes the build tag sdpnet_moves.
const RandomMoves = false
