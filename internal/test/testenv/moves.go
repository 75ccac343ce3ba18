package testenv

import (
	"cmp"
	"os"
	"testing"

	"github.com/sdpnet/sdpnet/internal/config"
)

// moveVariable passes the policy for moves on to the processes that a test starts.
const moveVariable = "SDPNET_TEST_MOVE"

// The policies for moves. [Random] needs [NeedRandomMoves].
const (
	Ordinary = ""
	Eager    = "eager"
	Random   = "random"
)

// SetMoves chooses when the later streams of this process and its children change
// their paths. It returns a function that puts the earlier policy back.
func SetMoves(policy string) (restore func()) {
	earlier := os.Getenv(moveVariable)
	if err := os.Setenv(moveVariable, policy); err != nil {
		panic(err)
	}
	config.SetMoves(policy)
	return func() { SetMoves(earlier) }
}

// MoveEagerly has the anchored streams of this process and its children pair at
// once, unless SDPNET_TEST_MOVE says otherwise.
func MoveEagerly() { SetMoves(cmp.Or(os.Getenv(moveVariable), Eager)) }

// NeedRandomMoves skips the test unless this build can change a stream's path at random.
// CI runs both builds.
func NeedRandomMoves(t testing.TB) {
	t.Helper()
	if !config.RandomMoves {
		t.Skip("needs the build tag sdpnet_moves")
	}
}
