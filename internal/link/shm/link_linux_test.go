package shm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// Released peers depend on these numbers. A change needs a new layout version.
func TestLayout(t *testing.T) {
	var s *segment
	var c control
	assert.Equal(t, map[string]uintptr{
		"segment": 50397184, "wide": 42008576, "second side": 4224, "announcement": 4, "ready": 128,
		"controls": 32768, "control": 256, "status": 64, "ended": 4, "nudged": 8, "roomAt": 12, "phase": 16, "progress": 128, "read": 8, "claim": 24,
		"cells": 65536, "cell": 128, "where": 8, "inline": 16, "bulk": 8454144,
	}, map[string]uintptr{
		"segment": unsafe.Sizeof(*s), "wide": unsafe.Offsetof(s.wide), "second side": unsafe.Sizeof(trunkSide{}),
		"announcement": unsafe.Offsetof(trunkSide{}.announcement), "ready": unsafe.Offsetof(trunkSide{}.ready),
		"controls": unsafe.Offsetof(s.controls), "control": unsafe.Sizeof(c), "status": unsafe.Sizeof(status{}),
		"ended": unsafe.Offsetof(status{}.ended), "nudged": unsafe.Offsetof(status{}.nudged),
		"roomAt": unsafe.Offsetof(status{}.roomAt), "phase": unsafe.Offsetof(status{}.phase), "progress": unsafe.Offsetof(c.progress), "read": unsafe.Offsetof(progress{}.mark),
		"claim": unsafe.Offsetof(progress{}.claim),
		"cells": unsafe.Offsetof(s.cells), "cell": unsafe.Sizeof(cell{}),
		"where": unsafe.Offsetof(cell{}.where), "inline": unsafe.Offsetof(cell{}.inline), "bulk": unsafe.Offsetof(s.bulk),
	})
}

func TestMessagesSurviveWrappingCursors(t *testing.T) {
	t.Run("own ring", func(t *testing.T) { wrapCursors(t, false) })
	t.Run("wide ring", func(t *testing.T) { wrapCursors(t, true) })
}

func wrapCursors(t *testing.T, wide bool) {
	seed, _ := testenv.Seed(t)
	rng := rand.New(rand.NewPCG(seed, 0))
	c, s := newRig(t, 0).connect(t)
	w, r := c.link, s.link
	defer w.Close(link.Graceful)
	defer r.Close(link.Graceful)

	if wide {
		gulp(t, w, r)
		require.NotZero(t, w.ring.wide)
	}
	const start = math.MaxUint32 - 4*cellCount
	w.sent, r.received, r.freed = start, start, start
	r.released.Store(start)
	w.ring.head = math.MaxUint32 - 8*wideSize + 1
	w.ring.tail = w.ring.head

	noise := make([]byte, 2*maxMessage)
	for i := range noise {
		noise[i] = byte(rng.Uint32())
	}
	var inFlight, lent [][2][]byte // what was sent, and where it was lent
	refused := 0
	for range 30000 {
		switch step := rng.IntN(7); {
		case step < 3 && len(inFlight)+len(lent) < cellCount:
			b := w.Reserve(1 + rng.IntN([]int{inlineSize, 300, maxMessage + 100, 4 * maxMessage}[rng.IntN(4)]))
			if b == nil {
				require.NotZero(t, len(inFlight)+len(lent), "an empty ring has room")
				refused++
				continue
			}
			n := len(b)
			if rng.IntN(4) == 0 {
				n = 1 + rng.IntN(n)
			}
			m := noise[rng.IntN(maxMessage):][:n]
			copy(b, m)
			w.Commit(n, false)
			inFlight = append(inFlight, [2][]byte{m})
		case step < 6:
			m, err := r.Next()
			require.NoError(t, err)
			require.Equal(t, len(inFlight) > 0, m != nil)
			if m != nil {
				lent, inFlight = append(lent, [2][]byte{inFlight[0][0], m}), inFlight[1:]
			}
		case len(lent) > 0 && rng.IntN(8) == 0:
			n := 1 + rng.IntN(len(lent))
			for _, m := range lent[:n] {
				require.True(t, bytes.Equal(m[0], m[1]), "a lent message was overwritten")
			}
			r.Release(n)
			lent = lent[n:]
		}
	}
	require.NotZero(t, refused, "the bulk ring never filled")
	require.Less(t, w.sent, uint32(start))
}

// converse sends n messages each way in turn.
func converse(t testing.TB, a, b *Link, n int) {
	for i := range 2 * n {
		a.Reserve(1)[0] = byte(i)
		a.Commit(1, false)
		if m, err := b.Next(); err != nil || len(m) != 1 || m[0] != byte(i) {
			t.Fatalf("message %d is %v, with the error %v", i, m, err)
		}
		b.Release(1)
		a, b = b, a
	}
}

func TestConversationKeepsToOnePageOfCells(t *testing.T) {
	c, s := newRig(t, 0).connect(t)
	a, b := c.link, s.link
	defer a.Close(link.Graceful)
	defer b.Close(link.Graceful)
	converse(t, a, b, 10*cellCount)
	assert.Equal(t, min(pageSize, cellCount*cellSize), min(resident(t, bytesOf(a.out)), cellCount*cellSize))

	// Wherever a conversation has left off, a burst has all the cells.
	for trips := range 2 * cellCount {
		converse(t, a, b, trips)
		for i := range cellCount {
			a.Reserve(1)[0] = byte(i)
			a.Commit(1, false)
		}
		for i := range cellCount {
			m, err := b.Next()
			require.NoError(t, err)
			require.Equal(t, []byte{byte(i)}, m)
		}
		b.Release(cellCount)
	}
}

func TestNoStampLiesUntilItsNumberComesAgain(t *testing.T) {
	c, s := newRig(t, 0).connect(t)
	a, b := c.link, s.link
	defer a.Close(link.Graceful)
	defer b.Close(link.Graceful)
	const start = rewindPeriod - 3*cellCount
	a.sent, b.received, b.freed = start, start, start
	converse(t, a, b, 4*cellCount)
	for i := range a.out {
		require.GreaterOrEqual(t, uint32(a.out[i].stamp.Load()), uint32(start), "cell %d", i)
	}
}

func resident(t *testing.T, b []byte) (n int) {
	pages := make([]byte, (len(b)+pageSize-1)/pageSize)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	for _, p := range pages {
		n += int(p&1) * pageSize
	}
	return n
}

func TestQuietConnectionGivesPagesBackAndGoesOn(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.streams(t)
	seg := (*r.dialer.blocks.Load())[0].seg
	data := bytes.Repeat([]byte("0123456789"), 100_000)
	for range 2 {
		// The last of it stays unread, which must not keep the pages.
		_, err := c.Write(data)
		require.NoError(t, err)
		require.NotZero(t, resident(t, bytesOf(&seg.bulk))+resident(t, bytesOf(&seg.wide)))
		testenv.Eventually(t, func() error {
			if n := resident(t, bytesOf(&seg.bulk)) + resident(t, bytesOf(&seg.wide)); n > 0 {
				return fmt.Errorf("%d bytes are resident", n)
			}
			return nil
		})
		got := make([]byte, len(data))
		_, err = io.ReadFull(s, got)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
	}
}

func TestReusedSlotStartsEmpty(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.connect(t)
	for _, l := range []*Link{c.link, s.link} {
		for range 3 {
			l.Commit(copy(l.Reserve(6), "secret"), false)
		}
	}
	c.link.Close(link.Graceful)
	s.link.Close(link.Graceful)

	c2, s2 := r.connect(t)
	require.Same(t, c.link.slot, c2.link.slot)
	for _, l := range []*Link{c2.link, s2.link} {
		m, err := l.Next()
		require.NoError(t, err)
		require.Nil(t, m)
	}
	c2.link.Close(link.Graceful)
	s2.link.Close(link.Graceful)
}

// requireNextDialIsItsOwn checks that nothing but a new dial gets accepted.
func requireNextDialIsItsOwn(t *testing.T, r *rig) {
	c, s := r.connect(t)
	defer c.link.Close(link.Graceful)
	defer s.link.Close(link.Graceful)
	require.Equal(t, c.link.stamp, s.link.stamp)
	require.Empty(t, r.links)
}

// The dialer gives up while the listener is deciding, and dials on the same slot
// as the listener goes on.
func TestAbandonedDialIsNeverAccepted(t *testing.T) {
	r := newRig(t, 0)
	for range 200 {
		ctx, cancel := context.WithCancel(t.Context())
		gaveUp := make(chan struct{})
		r.delays <- func() {
			cancel()
			<-gaveUp
		}
		_, err := r.dial(ctx)
		close(gaveUp)
		require.ErrorIs(t, err, context.Canceled)
		requireNextDialIsItsOwn(t, r)
	}
}

// Either may win, but the two ends must agree on which did.
func TestCancelRacesTheAnswer(t *testing.T) {
	r := newRig(t, 0)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for range 2000 {
		c, err := r.dial(ctx)
		if errors.Is(err, context.Canceled) {
			continue
		}
		require.NoError(t, err)
		s := <-r.links
		require.Equal(t, c.link.stamp, s.link.stamp)
		c.link.Close(link.Graceful)
		s.link.Close(link.Graceful)
	}
	requireNextDialIsItsOwn(t, r)
}

func TestTrunkOutlivesItsListener(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.streams(t)
	r.listener.Retire()
	_, err := r.dial(t.Context())
	require.ErrorIs(t, err, ErrRetired)

	_, err = c.Write([]byte("still here"))
	require.NoError(t, err)
	require.NoError(t, c.Close())
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	require.Equal(t, "still here", string(got))
	require.NoError(t, s.Close())
	r.letGo()
	awaitFreed(t, r.dialer, r.listener)
}

func TestDeathIsAResetOnlyWithBytesUnread(t *testing.T) {
	for read, want := range map[int]error{3: unix.ECONNRESET, 4: io.EOF} {
		r := newRig(t, 0)
		c, s := r.streams(t)
		_, err := c.Write([]byte("data"))
		require.NoError(t, err)
		_, err = io.ReadFull(s, make([]byte, read))
		require.NoError(t, err)
		require.NoError(t, unix.Shutdown(r.listener.sock.fd, unix.SHUT_RDWR))
		_, err = c.Read(make([]byte, 1))
		require.ErrorIs(t, err, want)
	}
}

func awaitFreed(t testing.TB, trunks ...interface{ isFreed() bool }) {
	testenv.Eventually(t, func() error {
		for _, trunk := range trunks {
			if !trunk.isFreed() {
				return fmt.Errorf("the %T is still mapped", trunk)
			}
		}
		return nil
	})
}

// Each side sleeps for every message here, so the bells must be drained.
func TestBellsDoNotFill(t *testing.T) {
	r := newRig(t, 0)
	c, s := r.connect(t)
	defer c.link.Close(link.Graceful)
	defer s.link.Close(link.Graceful)
	rung := make(chan struct{}, 1)
	s.link.Start(notifyFunc(func() { rung <- struct{}{} }))
	for i := range 3000 {
		direct := i%2 == 0 && s.link.PrepareSleep(link.Message)
		if direct {
			go func() {
				s.link.Sleep()
				rung <- struct{}{}
			}()
		} else {
			require.True(t, s.link.Arm(link.Message))
		}
		pause := unix.Timespec{Nsec: 300_000}
		_ = unix.Nanosleep(&pause, nil)
		c.link.Commit(len(c.link.Reserve(1)), false)
		<-rung
		m, err := s.link.Next()
		require.NoError(t, err)
		require.Len(t, m, 1)
		s.link.Release(1)
	}
}

type notifyFunc func()

func (f notifyFunc) Notify() { f() }
