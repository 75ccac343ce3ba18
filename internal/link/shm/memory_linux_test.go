package shm

import (
	"bytes"
	"io"
	"math"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/sdp"
)

// replace sets a variable of the package for one test, once earlier tests' trunks
// have given everything back.
func replace[T any](t *testing.T, variable *T, value T) {
	allBack := func() bool { return admitted.Load() == 0 && ringBytes.Load() == 0 }
	until(t, "earlier trunks are freed", allBack)
	old := *variable
	*variable = value
	t.Cleanup(func() {
		until(t, "the test's trunks are freed", allBack)
		*variable = old
	})
}

func limitTo(t *testing.T, bytes, mappings int64) {
	replace(t, &memoryLimits, func() host.Memory { return host.Memory{Bytes: bytes, Mappings: mappings} })
}

func TestMappingsAreLimited(t *testing.T) {
	limitTo(t, math.MaxInt64, 4*2)
	r := newRig(t, 0)
	_, _, err := newSegment()
	require.ErrorIs(t, err, unix.ENOMEM)

	a, b := socketPair(t)
	done := welcome(t.Context(), b, 0, acceptAll{})
	_, _, err = Connect(t.Context(), host.NewUnixConn(a), Route{}, 0)
	require.ErrorIs(t, err, config.RefusedMemory)
	<-done
	checkWorks(t, r)
}

func TestLinksFollowTheMemoryLimit(t *testing.T) {
	const allowed = 101 // two segments, 49 connections, and one more dialer's link
	limitTo(t, 2*allowed*linkMemory, math.MaxInt64)
	r := newRig(t, 0)
	for range 48 {
		r.streams(t)
	}
	c, s := r.connect(t)
	_, err := r.dial(t.Context())
	require.ErrorIs(t, err, config.RefusedMemory)
	c.link.Close(link.Graceful)
	s.link.Close(link.Graceful)
	checkWorks(t, r)
}

// fillRing commits messages until the bulk ring is full, and returns their bytes.
func fillRing(l *Link) (n int) {
	for b := l.Reserve(maxMessage); b != nil; b = l.Reserve(maxMessage) {
		l.Commit(copy(b, bytes.Repeat([]byte{1}, len(b))), false)
		n += len(b)
	}
	return n
}

func TestBudgetLimitsRingsAndCloseGivesPagesBack(t *testing.T) {
	replace(t, &ringBudget, func() int64 { return bulkSize - minRing })
	r := newRig(t, 0)
	first, firstPeer := r.connect(t)
	second, secondPeer := r.connect(t)
	require.Greater(t, fillRing(first.link), bulkSize-2*maxMessage)
	require.InDelta(t, minRing, fillRing(second.link), 4*lineSize)
	require.LessOrEqual(t, second.link.Memory(), max(minRing, pageSize)+pageSize)
	checkWorks(t, r)

	// The pages of a closed link are in use until its peer has closed too.
	first.link.Close(link.Graceful)
	r.dialer.trunk.sweep()
	require.EqualValues(t, bulkSize-minRing, ringBytes.Load())
	firstPeer.link.Close(link.Graceful)
	seg := first.link.slot.block.seg
	until(t, "the ring is back", func() bool { return ringBytes.Load() == 0 && resident(t, bytesOf(&seg.bulk[0])) == 0 })
	second.link.Close(link.Graceful)
	secondPeer.link.Close(link.Graceful)
}

func TestLongStalledConnectionGivesPagesBack(t *testing.T) {
	r := newRig(t, 0)
	writer, reader := r.connect(t)
	c := writer.stream()
	defer c.Abort()
	data := make([]byte, bulkSize/2)
	_, err := c.Write(data)
	require.NoError(t, err)
	// The reader has no engine yet, so nothing takes the bytes in.
	until(t, "the janitor gives up", func() bool {
		r.dialer.trunk.sweep()
		return writer.link.trimWaits.Load()
	})
	s := reader.stream()
	defer s.Abort()
	_, err = io.ReadFull(s, data)
	require.NoError(t, err)
	until(t, "the ring is back", func() bool { return resident(t, writer.link.ownRing()) == 0 })
}

func TestDormantLinkGivesPagesBackUnlessTheyAreUnread(t *testing.T) {
	r := newRig(t, 0)
	writer, reader := r.connect(t)
	c, s := writer.stream(), reader.stream()
	defer c.Abort()
	defer s.Abort()
	cells, got := bytesOf(writer.link.out), make([]byte, 5)
	for _, readFirst := range []bool{true, false, true} {
		_, err := c.Write([]byte("hello"))
		require.NoError(t, err)
		require.True(t, r.dialer.dormancy.due.Load())
		if readFirst {
			_, err = io.ReadFull(s, got)
			require.NoError(t, err)
		}
		r.dialer.trimDormant()
		require.NotZero(t, resident(t, cells), "it has only just sent")
		r.dialer.trimDormant()
		require.False(t, r.dialer.dormancy.due.Load(), "a dormant trunk still has a timer")
		require.Equal(t, readFirst, resident(t, cells) == 0)
		if !readFirst {
			_, err = io.ReadFull(s, got)
			require.NoError(t, err)
		}
		require.Equal(t, "hello", string(got))
		clear(got)
	}
}

// inRun returns the ends of an anchored link, on which the writer has sent text.
func inRun(t *testing.T, r *rig, text []byte) (l *Link, writer, reader *sdp.Leg) {
	w, peer := r.connect(t)
	writer, reader = w.leg(), peer.leg()
	t.Cleanup(writer.Close)
	t.Cleanup(reader.Close)
	reader.AllowReads(true)
	require.True(t, reader.SendNote(link.Note{Kind: link.NoteReady}))
	require.Len(t, writer.News().Notes, 1)
	require.True(t, writer.SendNote(link.Note{Kind: link.NoteUp}))
	_, err := writer.Write(text, nil)
	require.NoError(t, err)
	require.Equal(t, len(text), reader.News().Unread)
	return w.link, writer, reader
}

func TestAnchoredLinkGivesPagesBackToTheLast(t *testing.T) {
	r := newRig(t, 0)
	l, writer, reader := inRun(t, r, []byte("hello"))
	for range 2 {
		require.Equal(t, 5, reader.Discard(5))
		until(t, "the cells are back", func() bool { return resident(t, bytesOf(l.out)) == 0 })
		_, err := writer.Write([]byte("again"), nil)
		require.NoError(t, err)
		require.Equal(t, 5, reader.News().Unread)
	}
	reader.Discard(5)
	until(t, "the cells are back", func() bool { return resident(t, bytesOf(l.out)) == 0 })
	reader.News()
	require.NotZero(t, resident(t, bytesOf(l.out)), "the reader's look has touched no page")
	r.dialer.trimDormant()
	r.dialer.trimDormant()
	require.Zero(t, resident(t, bytesOf(l.out)))
}

func TestAnchoredLinkGivesPagesBackOnceItsPeerHasClosed(t *testing.T) {
	r, text := newRig(t, 0), make([]byte, 7000)
	l, _, reader := inRun(t, r, text)
	reader.Discard(len(text))
	reader.Close()
	until(t, "the ring is back", func() bool { return resident(t, l.ownRing()) == 0 })
}

func TestIdleWriterHearsOfAPeerThatClosedWithBytesUnread(t *testing.T) {
	_, writer, reader := inRun(t, newRig(t, 0), make([]byte, 7000))
	var told atomic.Bool
	writer.OnChange(func() { told.Store(true) })
	reader.Close()
	until(t, "the writer's stream is told", told.Load)
}

func requireTakenBack(t *testing.T, writer *sdp.Leg, raw bool, text []byte) {
	t.Helper()
	writer.Fetch(raw)
	back, _ := writer.Fetched()
	require.True(t, bytes.Equal(text, back), "%d of %d bytes have come back", len(back), len(text))
}

func TestJanitorSparesBytesThatMayBeTakenBack(t *testing.T) {
	text := bytes.Repeat([]byte("unread "), 1000)
	for name, raw := range map[string]bool{"the reader has closed": false, "a raw reader has dropped them": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 0)
			l, writer, reader := inRun(t, r, text)
			if writer.KeepSent(raw); raw {
				reader.Discard(len(text))
			} else {
				reader.Part()
				require.NotEqual(t, l.sent, l.peerReleased.Load(), "a Write could have gone over them")
			}
			for range 3 {
				r.dialer.trunk.sweep()
				r.dialer.trimDormant()
			}
			requireTakenBack(t, writer, raw, text)
		})
	}
}

func TestRewindSparesBytesThatMayBeTakenBack(t *testing.T) {
	r, text := newRig(t, 0), []byte("unread")
	for before := range lapCells {
		l, writer, reader := inRun(t, r, []byte{0})
		for range before {
			_, err := writer.Write([]byte{0}, nil)
			require.NoError(t, err)
		}
		_, claim := l.Claims()
		claim.Store(uint64(reader.News().Unread))
		reader.Discard(math.MaxInt)
		reader.PostNote(link.Note{Kind: link.NoteShut}) // only a conversation rewinds
		writer.News()

		writer.KeepSent(true)
		_, err := writer.Write(text, nil)
		require.NoError(t, err)
		writer.PostNote(link.Down(0, true))
		reader.Discard(reader.News().Unread)
		require.True(t, writer.SendNote(link.Note{Kind: link.NoteReady}))
		requireTakenBack(t, writer, true, text)
	}
}

// gulp has r take all of a full ring while w sleeps, and w go on.
func gulp(t *testing.T, w, r *Link) {
	fillRing(w)
	require.True(t, w.Arm(link.Room))
	for m, _ := r.Next(); m != nil; m, _ = r.Next() {
		r.Release(1)
	}
	require.NotNil(t, w.Reserve(maxMessage))
}

func TestWideRingIsLentAndGivesPagesBack(t *testing.T) {
	r := newRig(t, 0)
	var writers, readers []*Link
	for i := range wideRings + 1 {
		c, s := r.connect(t)
		writers, readers = append(writers, s.link), append(readers, c.link)
		gulp(t, s.link, c.link)
		require.Equal(t, i < wideRings, fillRing(s.link) > wideSize-2*maxMessage)
	}

	// What a closed link wrote stays until its peer has closed.
	for _, w := range writers {
		w.Close(link.Graceful)
	}
	r.listener.trunk.sweep()
	for _, l := range readers {
		m, err := l.Next()
		require.NoError(t, err)
		require.Equal(t, maxMessage, bytes.Count(m, []byte{1}))
		l.Close(link.Graceful)
	}
	b := writers[0].slot.block
	r.listener.trunk.sweep()
	until(t, "the wide rings are back", func() bool { return b.wideTaken.Load() == 0 })
	require.Zero(t, resident(t, bytesOf(&b.seg.wide)))
}
