package sdp

import (
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

// Tests run in synctest bubbles: time is virtual, and a lost wake-up shows as a
// call that is still blocked after forever.
const forever = time.Hour

// world is a connection over a memlink.
type world struct {
	*testing.T
	pair *memlink.Pair
	a, b *Conn
}

// scene says how to set a world up.
type scene struct {
	link memlink.Config
	a, b config.Config
}

// links are the kinds of link, with the smallest rings.
var links = map[string]memlink.Config{
	"plain":   {},
	"shared":  {Sleeper: true, Buffers: 16, RecvSize: 1024, RingBytes: 2048},
	"remote":  {Remote: true},
	"growing": {Remote: true, GrowTo: 8 << 10},
	"large":   {Buffers: 9, RecvSize: 16 << 10},
}

// play runs f on a new connection whose sequence numbers are about to wrap.
// Afterwards nothing may be moving or held, and the link must have no complaint.
func play(t *testing.T, s scene, f func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, pair: memlink.New(s.link)}
		la, lb := w.pair.End(0), w.pair.End(1)
		ha, hb := NewHello(la, &s.a), NewHello(lb, &s.b)
		w.a, w.b = Open(la, ha, hb, &s.a), Open(lb, hb, ha, &s.b)
		for _, c := range []*Conn{w.a, w.b} {
			c.win.skip(math.MaxUint32 - uint32(s.link.Seed%64))
		}
		defer func() {
			_, _ = w.a.Close(), w.b.Close()
			time.Sleep(forever)
			if t.Failed() {
				t.Logf("link: %+v", s.link)
			}
			require.NoError(t, w.pair.Faults())
			require.Zero(t, w.pair.AccessErrors(), "a key was misused")
			require.True(t, w.pair.Closed(0) && w.pair.Closed(1), "a link was not given back")
			require.Zero(t, status.Buffered.Load(), "spilled bytes were not given back")
		}()
		f(w)
		w.requireQuiet()
	})
}

func (w *window) skip(n uint32) {
	for _, seq := range []*uint32{&w.sent, &w.acked, &w.limit, &w.received, &w.granted} {
		*seq += n
	}
}

// onLinks plays f on every kind of link, both prompt and mischievous.
func onLinks(t *testing.T, f func(w *world)) {
	for name, cfg := range links {
		t.Run(name, func(t *testing.T) {
			play(t, scene{link: cfg}, f)
			for seed := range seeds(2) {
				cfg.Seed, cfg.Delay, cfg.Mischief = seed, 3*time.Millisecond, 0.1
				play(t, scene{link: cfg}, f)
			}
		})
	}
}

// seeds yields n seeds, a hundred times as many if SDPNET_TEST_LONG is 1, or
// only SDPNET_TEST_SEED. A seed fixes the link and the calls, but not the order
// in which goroutines run.
func seeds(n uint64) func(func(uint64) bool) {
	first := uint64(0)
	if os.Getenv("SDPNET_TEST_LONG") == "1" {
		n *= 100
	}
	if seed, err := strconv.ParseUint(os.Getenv("SDPNET_TEST_SEED"), 10, 64); err == nil {
		first, n = seed, 1
	}
	return func(yield func(uint64) bool) {
		for i := uint64(0); i < n && yield(first+i); i++ {
		}
	}
}

func settleDown() { time.Sleep(time.Minute) }

// requireQuiet checks that the ends stop talking, and that no timer keeps firing.
func (w *world) requireQuiet() {
	w.Helper()
	settleDown()
	before := w.pair.Steps()
	settleDown()
	require.Equal(w, before, w.pair.Steps(), "the ends keep talking")
	for _, c := range []*Conn{w.a, w.b} {
		c.mu.Lock()
		ticking := c.ticking && !c.ending.closed
		c.mu.Unlock()
		require.False(w, ticking, "an idle connection keeps ticking")
	}
}

// together runs the functions at once, and fails if they do not all return.
func (w *world) together(fs ...func()) {
	w.Helper()
	var wg sync.WaitGroup
	for _, f := range fs {
		wg.Go(f)
	}
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(forever):
		w.Errorf("deadlock\na: %s\nb: %s", w.a.describe(), w.b.describe())
		w.a.Abort()
		w.b.Abort()
		<-done
	}
	if w.Failed() {
		w.FailNow()
	}
}

func (c *Conn) describe() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return fmt.Sprintf("credits %d, peer's %d, held %d, spilled %d, pending %b, reader wants %d, writer wants %d, %+v %+v",
		c.win.credits(), c.win.peerCredits(), len(c.in.held.items)-c.in.held.head, c.in.spill.size,
		c.out.pending, c.reader.want, c.writer.want, c.ending, c.count)
}

// stream is what every test sends: no stretch of it equals another.
var stream = func() []byte {
	b := make([]byte, 6<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// send writes stream[from:to]. Like receive, it may run on any goroutine.
func (w *world) send(c *Conn, from, to int) {
	if n, err := c.Write(stream[from:to]); n != to-from || err != nil {
		w.Errorf("Write of %d bytes: %d, %v", to-from, n, err)
	}
}

func (w *world) receive(c *Conn, from, to int) {
	b := make([]byte, to-from)
	if n, err := io.ReadFull(c, b); err != nil {
		w.Errorf("Read of %d bytes: %d, %v", len(b), n, err)
	} else if string(b) != string(stream[from:to]) {
		w.Errorf("wrong bytes in [%d:%d]", from, to)
	}
}

// fill writes the stream until the peer takes no more, and returns how much it took.
func (w *world) fill(c *Conn, from int) int {
	for {
		_ = c.SetWriteDeadline(time.Now().Add(time.Second))
		n, err := c.Write(stream[from:])
		_ = c.SetWriteDeadline(time.Time{})
		require.ErrorIs(w, err, os.ErrDeadlineExceeded)
		if from += n; n == 0 {
			return from
		}
	}
}

func readError(c *Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// limitSpill sets the budget of the process, and each connection's assured slack,
// for one test.
func limitSpill(t *testing.T, budget int64, assured int) {
	oldBudget, oldAssured := spillBudget, assuredSlack
	spillBudget, assuredSlack = func() int64 { return budget }, assured
	t.Cleanup(func() { spillBudget, assuredSlack = oldBudget, oldAssured })
}
