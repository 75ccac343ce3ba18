package sdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// flow is one direction of a random conversation.
type flow struct {
	w        *world
	from, to *Conn
	total    int

	accepted, received int
	writeErr, readErr  error
}

// size is of any magnitude, but mostly large where that means zero copy.
func (f *flow) size(rng *rand.Rand) int {
	if f.from.zc != nil && rng.IntN(3) > 0 {
		return 1 + rng.IntN(8<<10)
	}
	return 1 + rng.IntN(1<<rng.IntN(15))
}

func dawdle(rng *rand.Rand) {
	if rng.IntN(8) == 0 {
		time.Sleep(time.Duration(rng.Int64N(int64(20*time.Millisecond))) >> rng.IntN(8))
	}
}

// deadline is mostly none, and sometimes past.
func deadline(rng *rand.Rand) time.Time {
	if rng.IntN(4) > 0 {
		return time.Time{}
	}
	return time.Now().Add(time.Duration(rng.Int64N(int64(8*time.Millisecond)))>>rng.IntN(6) - 20*time.Microsecond)
}

// write sends the stream by every means that there is, and then half-closes.
func (f *flow) write(rng *rand.Rand) {
	c := f.from
	for f.accepted < f.total {
		dawdle(rng)
		if rng.IntN(16) == 0 {
			_ = c.SetNoDelay(rng.IntN(2) == 0)
		}
		_ = c.SetWriteDeadline(deadline(rng))
		p := bytes.Clone(stream[f.accepted:min(f.accepted+f.size(rng), f.total)])
		n, err, want := 0, error(nil), len(p)
		switch rng.IntN(6) {
		case 0:
			i, j := rng.IntN(len(p)), rng.IntN(len(p))
			i, j = min(i, j), max(i, j)
			n, err = c.WriteBuffers([][]byte{p[:i], p[i:j], nil, p[j:]})
		case 1:
			n, err = c.Fill(len(p), func(b []byte) int {
				want = copy(b[:rng.IntN(len(b)+1)], p)
				return want
			})
		default:
			n, err = c.Write(p)
		}
		clear(p) // the buffer is ours again
		f.accepted += n
		if err == nil && n != want {
			f.w.Errorf("wrote %d of %d bytes with no error", n, want)
		}
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			f.writeErr = err
			return
		}
	}
	_ = c.CloseWrite()
}

// read takes the stream by every means that there is, up to its end.
func (f *flow) read(rng *rand.Rand) {
	c := f.to
	var last []byte
	for {
		dawdle(rng)
		_ = c.SetReadDeadline(deadline(rng))
		p := make([]byte, f.size(rng))
		n, err := 0, error(nil)
		if rng.IntN(6) == 0 {
			n, err = c.Drain(func(b []byte) int { return copy(p, b) })
		} else {
			n, err = c.Read(p)
		}
		if bytes.Count(last, []byte{0}) != len(last) {
			f.w.Errorf("a buffer changed after Read had returned")
		}
		if (n == 0) == (err == nil) || !bytes.Equal(p[:n], stream[f.received:][:n]) {
			f.w.Errorf("at byte %d: Read gave %d bytes, which are wrong, and %v", f.received, n, err)
			c.Abort()
			return
		}
		last = p
		clear(last)
		f.received += n
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			f.readErr = err
			return
		}
	}
}

// converse runs a random conversation in both directions beside meddle.
func converse(w *world, seed uint64, most int, meddle func(*rand.Rand)) [2]*flow {
	rng := func(i int) *rand.Rand { return rand.New(rand.NewPCG(seed, uint64(i))) }
	flows := [2]*flow{{w: w, from: w.a, to: w.b}, {w: w, from: w.b, to: w.a}}
	jobs := []func(){func() { meddle(rng(9)) }}
	for i, f := range flows {
		r := rng(i)
		f.total = r.IntN(most)
		if r.IntN(2) == 0 {
			require.NoError(w, f.to.SetReadBuffer(0))
		}
		jobs = append(jobs, func() { f.write(rng(2 + i)) }, func() { f.read(rng(4 + i)) })
	}
	w.together(jobs...)
	return flows
}

func leaveAlone(*rand.Rand) {}

func (f *flow) requireComplete() {
	require.NoError(f.w, f.writeErr)
	require.Equal(f.w, io.EOF, f.readErr)
	require.Equal(f.w, f.total, f.received)
}

// requireHonest checks a flow that may have been cut off.
func (f *flow) requireHonest() {
	if errors.Is(f.readErr, io.EOF) {
		require.Equal(f.w, f.accepted, f.received, "a stream that lost bytes ended in EOF")
	}
	for _, err := range []error{f.readErr, f.writeErr} {
		require.NotErrorIs(f.w, err, syscall.EPROTO)
		_, isErrno := errors.AsType[syscall.Errno](err)
		require.True(f.w, err == nil || isErrno || errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed), "%v", err)
	}
}

// randomScene picks a link and its manners.
func randomScene(seed uint64) scene {
	rng := rand.New(rand.NewPCG(seed, 99))
	names := slices.Sorted(maps.Keys(links))
	cfg := links[names[seed%uint64(len(names))]]
	cfg.Seed = seed
	cfg.Buffers = max(cfg.Buffers, 8) + rng.IntN(3)
	cfg.Delay = []time.Duration{0, 100 * time.Microsecond, 5 * time.Millisecond}[rng.IntN(3)]
	cfg.Mischief = []float64{0, 0.02, 0.3}[rng.IntN(3)]
	return scene{link: cfg}
}

// eachSeed plays f on random scenes, some with little or no room to spill.
func eachSeed(t *testing.T, n uint64, pick func(uint64) scene, f func(w *world, seed uint64)) {
	for seed := range seeds(n) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			limitSpill(t, []int64{256 << 20, 3000, 0}[seed%3], []int{0, 64 << 10}[seed/3%2])
			play(t, pick(seed), func(w *world) { f(w, seed) })
		})
	}
}

// conversation is the most that a flow sends.
func (w *world) conversation() int {
	if w.a.zc != nil {
		return 120 << 10
	}
	return 40 << 10
}

func deliversEveryByte(w *world, seed uint64) {
	for _, f := range converse(w, seed, w.conversation(), leaveAlone) {
		f.requireComplete()
	}
}

func endsAtAnyTime(w *world, seed uint64) {
	flows := converse(w, seed, w.conversation(), func(rng *rand.Rand) {
		time.Sleep(time.Duration(rng.Int64N(int64(100*time.Millisecond))) >> rng.IntN(8))
		switch rng.IntN(5) {
		case 0:
			w.a.Abort()
		case 1:
			w.pair.Evict()
		case 2:
			_ = w.a.CloseWrite()
		default:
			_ = w.a.Close()
		}
	})
	for _, f := range flows {
		f.requireHonest()
	}
}

// breakAtEveryStep cuts a short conversation off at step 1, 2, and so on, until
// it ends before that step.
func breakAtEveryStep(t *testing.T, s scene, most int) {
	for reached := true; reached && !t.Failed(); {
		s.link.BreakAt++
		play(t, s, func(w *world) {
			flows := converse(w, s.link.Seed, most, leaveAlone)
			reached = w.pair.Steps() >= s.link.BreakAt
			for _, f := range flows {
				if f.requireHonest(); !reached {
					f.requireComplete()
				}
			}
		})
	}
}

func TestScheduleDeliversEveryByte(t *testing.T) { eachSeed(t, 150, randomScene, deliversEveryByte) }

func TestScheduleEndsAtAnyTime(t *testing.T) { eachSeed(t, 150, randomScene, endsAtAnyTime) }

func TestScheduleBreaksAtEveryStep(t *testing.T) {
	for seed := range seeds(10) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { breakAtEveryStep(t, randomScene(seed), 2<<10) })
	}
}
