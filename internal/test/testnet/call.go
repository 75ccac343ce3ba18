package testnet

import (
	"os"
	"runtime/pprof"
	"testing"
	"time"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// A Call is a function running in the background.
type Call struct {
	done chan struct{}
	err  error // set before done is closed
}

// Go starts f.
func Go(f func() error) *Call {
	c := &Call{done: make(chan struct{})}
	go func() {
		defer close(c.done)
		c.err = f()
	}()
	return c
}

// Done is closed when the function has returned.
func (c *Call) Done() <-chan struct{} { return c.done }

// Err waits for the function without limit and returns its error.
func (c *Call) Err() error {
	<-c.done
	return c.err
}

// Wait returns the function's error. If the function hangs, Wait prints every
// goroutine's stack and fails the test.
func (c *Call) Wait(t testing.TB) error {
	t.Helper()
	select {
	case <-c.done:
	case <-time.After(testenv.Patience()):
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		t.Fatalf("a call hangs: it has not returned after %v", testenv.Patience())
	}
	return c.err
}

// Blocked gives the function time to block, and fails the test if it returns.
func (c *Call) Blocked(t testing.TB) *Call {
	t.Helper()
	select {
	case <-c.done:
		t.Fatalf("a call that should block returned %v", c.err)
	case <-time.After(testenv.Scale(20*time.Millisecond, 100*time.Millisecond)):
	}
	return c
}

// Do runs f under the watchdog of [Call.Wait].
func Do(t testing.TB, f func() error) error {
	t.Helper()
	return Go(f).Wait(t)
}
