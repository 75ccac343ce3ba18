package sdp

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

func (w *world) ringBytes(c *Conn) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.link.Memory()
}

func TestSlackWithNoReader(t *testing.T) {
	play(t, scene{link: links["large"]}, func(w *world) {
		n := w.fill(w.a, 0)
		require.InDelta(w, defaultReadBuffer, n, float64(w.ringBytes(w.b)))
		w.together(func() { w.receive(w.b, 0, n) })
	})
}

func TestBothEndsWriteFirst(t *testing.T) {
	const n = 48 << 10
	onLinks(t, func(w *world) {
		talk := func(c *Conn) func() {
			return func() {
				w.send(c, 0, n)
				w.receive(c, 0, n)
			}
		}
		w.together(talk(w.a), talk(w.b))
	})
}

func TestClosedWindowsOnBothSides(t *testing.T) {
	onLinks(t, func(w *world) {
		require.NoError(w, w.a.SetReadBuffer(0))
		require.NoError(w, w.b.SetReadBuffer(0))
		toB, toA := w.fill(w.a, 0), w.fill(w.b, 0)
		require.InDelta(w, minReadBuffer, toB, float64(2*w.ringBytes(w.b)))
		require.InDelta(w, minReadBuffer, toA, float64(2*w.ringBytes(w.a)))
		w.requireQuiet()

		// One direction runs on while the other stays closed.
		const more = 16 << 10
		w.together(func() { w.send(w.a, toB, toB+more) }, func() { w.receive(w.b, 0, toB+more) })
		w.together(func() { w.receive(w.a, 0, toA) })
	})
}

func TestUnreadDataDoesNotHoldUpTheOtherDirection(t *testing.T) {
	limitSpill(t, 0, 0)
	onLinks(t, func(w *world) {
		n := w.fill(w.a, 0)
		require.LessOrEqual(w, n, 2*w.ringBytes(w.b))
		w.together(func() { w.send(w.b, 0, 32<<10) }, func() { w.receive(w.a, 0, 32<<10) })
		require.LessOrEqual(w, w.fill(w.a, n), 3*w.ringBytes(w.b))
	})
}

// The peer's ring has credits to spare, and no room for more data.
func TestFullRingDoesNotHoldUpTheOtherDirection(t *testing.T) {
	limitSpill(t, 0, 0)
	play(t, scene{link: links["shared"]}, func(w *world) {
		w.send(w.a, 0, 2*(1024-headerLen))
		w.together(func() { w.send(w.b, 0, 64<<10) }, func() { w.receive(w.a, 0, 64<<10) })
	})
}

// An end whose own Write is stuck keeps to the budget too.
func TestBudgetHoldsWhileBothEndsAreStuck(t *testing.T) {
	limitSpill(t, 0, 0)
	play(t, scene{link: memlink.Config{Buffers: 64, RecvSize: 1024, RingBytes: 4096}}, func(w *world) {
		var toA, toB int
		w.together(func() { toB = w.fill(w.a, 0) }, func() { toA = w.fill(w.b, 0) })
		require.Zero(w, status.Buffered.Load())
		w.together(func() { w.receive(w.a, 0, toA) }, func() { w.receive(w.b, 0, toB) })
	})
}

func TestWriteThatNeedsASpillWaitsAtTheCeiling(t *testing.T) {
	const ceiling, size = 1 << 20, 256 << 10
	limitSpill(t, 0, 0)
	old := spillCeiling
	spillCeiling = func() int64 { return ceiling }
	t.Cleanup(func() { spillCeiling = old })
	play(t, scene{link: memlink.Config{Buffers: 16, RecvSize: 1024}}, func(w *world) {
		status.Buffered.Add(ceiling) // held by other connections
		n := w.fill(w.a, 0)
		w.together(func() { w.send(w.b, 0, size) }, func() { w.receive(w.a, 0, size) }, func() {
			time.Sleep(10 * time.Second)
			if status.Buffered.Add(-ceiling) != 0 || w.b.Counters().BytesSent == size {
				w.Error("the ceiling was ignored")
			}
		})
		w.receive(w.b, 0, n)
	})
}

func TestSlackReturnsWithTheBudget(t *testing.T) {
	limitSpill(t, 1<<20, 0)
	onLinks(t, func(w *world) {
		status.Buffered.Add(1 << 20) // held by other connections
		w.together(func() { w.send(w.a, 0, 200<<10) }, func() {
			time.Sleep(10 * time.Second)
			if w.a.Counters().BytesSent == 200<<10 {
				w.Error("the budget was ignored")
			}
			status.Buffered.Add(-1 << 20)
		})
	})
}

// A Release ends the peer's Nudge, though it may not make the room that it needs.
func TestSlackAfterAReleaseThatIsTooSmall(t *testing.T) {
	play(t, scene{link: memlink.Config{Buffers: 16, RecvSize: 1024, RingBytes: 1500}}, func(w *world) {
		w.send(w.a, 0, 1)
		w.together(func() { w.send(w.a, 1, 20<<10) }, func() {
			time.Sleep(tick / 2)
			w.receive(w.b, 0, 1)
		})
	})
}

// Messages that were granted before the store filled up wait in link buffers.
func TestSlackReturnsAfterAPartialRead(t *testing.T) {
	play(t, scene{link: memlink.Config{RecvSize: 1024}}, func(w *world) {
		w.send(w.a, 0, 256<<10)
		settleDown()
		require.NoError(w, w.b.SetReadBuffer(128<<10))
		n := w.fill(w.a, 256<<10)
		w.receive(w.b, 0, 250<<10)
		w.together(func() { w.send(w.a, n, n+64<<10) })
	})
}

func TestSlowReaderIsNotSpilledFor(t *testing.T) {
	play(t, scene{link: links["large"]}, func(w *world) {
		const piece = 4 << 10
		w.together(func() { w.send(w.a, 0, 1<<20) }, func() {
			for at := 0; at < 1<<20; at += piece {
				time.Sleep(tick / 3)
				w.receive(w.b, at, at+piece)
				if status.Buffered.Load() != 0 {
					w.Errorf("spilled at byte %d", at)
				}
			}
		})
	})
}

func TestEachConnectionKeepsSomeSlack(t *testing.T) {
	limitSpill(t, 0, assuredSlack)
	onLinks(t, func(w *world) {
		const size, total = 64, 1000 * 64
		talk := func(c *Conn) func() {
			return func() {
				for at := 0; at < total; at += size {
					w.send(c, at, at+size)
				}
				w.receive(c, 0, total)
			}
		}
		w.together(talk(w.a), talk(w.b))
		require.LessOrEqual(w, w.fill(w.a, total)-total, assuredSlack+3*w.ringBytes(w.b))
	})
}

func TestLargeReadsFindTheirWorthReady(t *testing.T) {
	play(t, scene{link: links["large"]}, func(w *world) {
		const size, reads = 512 << 10, 8
		var got []int
		w.together(func() { w.send(w.a, 0, 3*size+reads*size) }, func() {
			buf, at := make([]byte, size), 0
			for range reads {
				n, _ := w.b.Read(buf)
				at, got = at+n, append(got, n)
				time.Sleep(tick / 2)
			}
			w.receive(w.b, at, 3*size+reads*size)
		})
		for _, n := range got[1:] {
			require.Equal(w, size, n, "%v", got)
		}
	})
}
