package sdp

import (
	"testing"
	"testing/synctest"
)

// A poller serves many connections, so it must not queue for the lock of one.
func TestNotifyOfABlockedCallTakesNoLock(t *testing.T) {
	play(t, scene{}, func(w *world) {
		w.together(func() { w.receive(w.b, 0, 1) }, func() {
			synctest.Wait()
			w.b.mu.Lock()
			handler{w.b}.Notify() // which would hang if it took the lock
			w.b.mu.Unlock()
			w.send(w.a, 0, 1)
		})
	})
}
