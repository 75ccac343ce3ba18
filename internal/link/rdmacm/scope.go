package rdmacm

import (
	"bytes"
	"fmt"
	"runtime"

	"github.com/sdpnet/sdpnet/internal/link/poller"
)

// Scope is a testing/synctest bubble, or zero for the rest of the process. A
// bubble's goroutines, channels and timers may not be used outside it, so scopes
// share nothing that has any.
type Scope uint64

// CurrentScope returns the caller's scope.
func CurrentScope() Scope {
	if !poller.InBubble() {
		return 0
	}
	// Only the heading of a stack trace names the bubble.
	heading := make([]byte, 128)
	_, number, _ := bytes.Cut(heading[:runtime.Stack(heading, false)], []byte("synctest bubble "))
	var n Scope
	_, _ = fmt.Sscanf(string(number), "%d", &n) // failing that, all bubbles are one scope
	return n + 1
}
