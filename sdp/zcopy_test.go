package sdp

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

var directModes = map[string]config.ZeroCopy{"read": config.ZeroCopyRead, "write": config.ZeroCopyWrite}

// directScene has both ends in one mode, with the lowest threshold.
func directScene(mode config.ZeroCopy) scene {
	cfg := config.Config{ZeroCopy: mode, ZeroCopyThreshold: 1}
	return scene{a: cfg, b: cfg, link: memlink.Config{
		Remote: true, RecvSize: 1024,
		Direct: &link.Abilities{Read: true, Revoke: true, MaxRegion: 1 << 20},
	}}
}

func inModes(t *testing.T, f func(t *testing.T, s scene)) {
	for name, mode := range directModes {
		t.Run(name, func(t *testing.T) { f(t, directScene(mode)) })
	}
}

func randomDirectScene(seed uint64) scene {
	rng := rand.New(rand.NewPCG(seed, 98))
	s := directScene(config.ZeroCopy(rng.IntN(3)))
	s.b.ZeroCopy = config.ZeroCopy(rng.IntN(3))
	s.link.Seed = seed
	s.link.RecvSize = []int{link.MinRoom, 1024}[rng.IntN(2)]
	s.link.GrowTo = 2048 * rng.IntN(2)
	s.link.Delay = []time.Duration{0, 100 * time.Microsecond, 5 * time.Millisecond}[rng.IntN(3)]
	s.link.Mischief = []float64{0, 0.02, 0.3}[rng.IntN(3)]
	s.link.Direct = &link.Abilities{Read: rng.IntN(8) > 0, Revoke: rng.IntN(3) > 0, MaxRegion: 2048 << rng.IntN(4)}
	return s
}

func TestZeroCopyScheduleDeliversEveryByte(t *testing.T) {
	var all, uncopied uint64
	eachSeed(t, 200, randomDirectScene, func(w *world, seed uint64) {
		deliversEveryByte(w, seed)
		a, b := w.a.Counters(), w.b.Counters()
		require.Equal(w, a.BytesSent, b.BytesReceived)
		require.Equal(w, a.BytesNotCopied, b.BytesNotCopied)
		all, uncopied = all+a.BytesSent+a.BytesReceived, uncopied+a.BytesNotCopied
	})
	if all > 4<<20 {
		require.Greater(t, uncopied, all/8, "the schedule hardly exercises zero copy")
	}
}

func TestZeroCopyScheduleEndsAtAnyTime(t *testing.T) {
	eachSeed(t, 200, randomDirectScene, endsAtAnyTime)
}

func TestZeroCopyScheduleBreaksAtEveryStep(t *testing.T) {
	for seed := range seeds(10) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { breakAtEveryStep(t, randomDirectScene(seed), 8<<10) })
	}
}

// uncopied moves stream[from:to] to a reader that is waiting, and returns how
// much of it was not copied.
func (w *world) uncopied(from, to int) int {
	before := w.a.Counters().BytesNotCopied
	w.together(func() { w.send(w.a, from, to) }, func() { w.receive(w.b, from, to) })
	return int(w.a.Counters().BytesNotCopied - before)
}

func TestOnlyTheUnalignedHeadIsCopied(t *testing.T) {
	inModes(t, func(t *testing.T, s scene) {
		play(t, s, func(w *world) {
			for _, from := range []int{1, 100, alignment - 1} {
				require.Equal(w, 64<<10-alignment, w.uncopied(from, 64<<10))
			}
		})
	})
}

func TestSmallReadsAreCopied(t *testing.T) {
	inModes(t, func(t *testing.T, s scene) {
		play(t, s, func(w *world) {
			w.together(func() { w.send(w.a, 0, 6400) }, func() {
				for at := 0; at < 6400; at += 100 {
					w.receive(w.b, at, at+100)
				}
			})
			require.Zero(w, w.a.Counters().BytesNotCopied)
		})
	})
}

func TestZeroCopyKeepsTheSlack(t *testing.T) {
	const n, piece = 3 << 20, 64 << 10
	inModes(t, func(t *testing.T, s scene) {
		play(t, s, func(w *world) {
			talk := func(c *Conn) func() {
				return func() {
					start := time.Now()
					for at := 0; at < n; at += piece {
						w.send(c, at, at+piece)
					}
					assert.Less(w, time.Since(start), 3*forcedPatience, "only the first offer should wait for a reader")
					w.receive(c, 0, n)
				}
			}
			w.together(talk(w.a), talk(w.b))
			require.Positive(w, w.uncopied(0, piece), "a reader brings zero copy back")
		})
	})
}

func TestFailedRegistrationMeansCopying(t *testing.T) {
	inModes(t, func(t *testing.T, s scene) {
		s.link.Unpinnable = true
		play(t, s, func(w *world) { require.Zero(w, w.uncopied(0, 64<<10)) })
	})
}

func TestRegistrationIsInterrupted(t *testing.T) {
	inModes(t, func(t *testing.T, s scene) {
		s.link.RegisterTime = time.Minute
		play(t, s, func(w *world) {
			start := time.Now()
			require.NoError(w, w.a.SetWriteDeadline(start.Add(time.Second)))
			n, err := w.a.Write(stream[:64<<10])
			require.ErrorIs(w, err, os.ErrDeadlineExceeded)
			require.Zero(w, n)
			require.Equal(w, time.Second, time.Since(start))

			require.NoError(w, w.a.SetWriteDeadline(time.Time{}))
			time.AfterFunc(time.Second, func() { assert.NoError(w, w.a.Close()) })
			_, err = w.a.Write(stream[:64<<10])
			require.ErrorIs(w, err, net.ErrClosed)
			require.Equal(w, 2*time.Second, time.Since(start))
			require.Equal(w, io.EOF, readError(w.b))
		})
	})
}

// A Write drops the lock to register, to wait and to release, and between its pieces.
func TestShortWriteStaysOutOfAZeroCopyWrite(t *testing.T) {
	inModes(t, func(t *testing.T, s scene) {
		s.link.RegisterTime, s.link.Direct.MaxRegion = tick, 4096
		play(t, s, func(w *world) {
			short := func() bool {
				w.a.mu.Lock()
				defer w.a.mu.Unlock()
				return w.a.writeShort(stream[:1])
			}
			require.True(w, short(), "a connection with zero copy has the short path too")
			w.receive(w.b, 0, 1)

			const size, gap = 4 * 4096, tick / 3
			w.together(func() { w.send(w.a, 0, size) }, func() { w.receive(w.b, 0, size) }, func() {
				for range 4 * tick / gap {
					time.Sleep(gap)
					assert.False(w, short())
				}
			})
			require.Positive(w, w.a.Counters().BytesNotCopied)
		})
	})
}

func TestCancelledWriteHasAnExactCount(t *testing.T) {
	const taken = 20 << 10
	for name, stop := range map[string]func(*Conn) error{
		"deadline":   func(c *Conn) error { return c.SetWriteDeadline(time.Now()) },
		"Close":      (*Conn).Close,
		"CloseWrite": (*Conn).CloseWrite,
	} {
		t.Run(name, func(t *testing.T) {
			inModes(t, func(t *testing.T, s scene) {
				play(t, s, func(w *world) {
					w.together(func() {
						n, err := w.a.Write(stream[:64<<10])
						assert.Error(w, err)
						assert.Equal(w, taken, n)
						_ = w.a.CloseWrite()
					}, func() {
						w.receive(w.b, 0, taken)
						assert.NoError(w, stop(w.a))
						time.Sleep(tick)
						assert.Equal(w, io.EOF, readError(w.b))
					})
				})
			})
		})
	}
}

func TestAutoChooses(t *testing.T) {
	cached := func(b []byte) bool { return true }
	for _, c := range []struct {
		name     string
		adjust   func(*scene)
		size     int
		uncopied bool
	}{
		{"plain memory, below", func(*scene) {}, plainThreshold - 1, false},
		{"plain memory", func(*scene) {}, plainThreshold, true},
		{"cached memory, below", func(s *scene) { s.link.Cached = cached }, cachedThreshold - 1, false},
		{"cached memory", func(s *scene) { s.link.Cached = cached }, cachedThreshold, true},
		{"a software device", func(s *scene) { s.link.Direct.Software = true }, plainThreshold, false},
		{"a threshold", func(s *scene) { s.link.Direct.Software, s.a.ZeroCopyThreshold = true, 4096 }, 4096, true},
		{"no reads", func(s *scene) { s.link.Direct.Read = false }, plainThreshold, true},
		{"peer is off", func(s *scene) { s.b.ZeroCopy = config.ZeroCopyOff }, plainThreshold, false},
		{"only the writer is forced", func(s *scene) { s.a.ZeroCopy = config.ZeroCopyWrite }, forcedThreshold, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := directScene(config.ZeroCopyAuto)
			s.a, s.b, s.link.RecvSize = config.Config{}, config.Config{}, 64<<10
			c.adjust(&s)
			play(t, s, func(w *world) { require.Equal(w, c.uncopied, w.uncopied(0, c.size) > c.size/2) })
		})
	}
}

func TestAutoBacksOffFromAReaderThatDeclines(t *testing.T) {
	const size, writes = 1000, 100
	play(t, directScene(config.ZeroCopyAuto), func(w *world) {
		w.together(func() {
			for i := range writes {
				w.send(w.a, i*size, (i+1)*size)
			}
		}, func() {
			for at := 0; at < size*writes; at += 100 {
				w.receive(w.b, at, at+100)
			}
		})
		// An offer that is declined makes two messages of one.
		require.Less(w, w.a.Counters().MessagesSent, uint64(writes*3/2))
	})
}
