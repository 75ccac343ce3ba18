//go:build sdpnet_moves

package config

import "os"

// RandomMoves says that this build can change a stream's path at random.
const RandomMoves = true

// A whole program has no test to call SetMoves.
func init() { SetMoves(os.Getenv("SDPNET_TEST_MOVE")) }
