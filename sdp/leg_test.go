package sdp

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func openLegs(t *testing.T) (a, b *Leg) {
	p, cfg := memlink.New(memlink.Config{Buffers: 24, RecvSize: 256, Remote: true}), &config.Config{}
	ours, theirs := NewHello(p.End(0), cfg), NewHello(p.End(1), cfg)
	a, b = OpenLeg(p.End(0), ours, theirs, cfg), OpenLeg(p.End(1), theirs, ours, cfg)
	t.Cleanup(func() {
		a.Close()
		b.Close()
		require.NoError(t, p.Faults())
	})
	return a, b
}

// forge sends a message that k's own rules would not.
func forge(k *Leg, id mid, body ...byte) {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	k.c.sendPending(0, id, controlCredits, body)
}

func TestHostileLegCostsOnlyItsLink(t *testing.T) {
	for name, attack := range map[string]func(k *Leg){
		"payload outside a run":  func(k *Leg) { forge(k, midData, 1) },
		"a short note":           func(k *Leg) { forge(k, midNote, 1) },
		"a Fetch with no recall": func(k *Leg) { forge(k, midFetch) },
		"a Return with no Fetch": func(k *Leg) { forge(k, midReturn, 0, 1) },
		"a flood of notes": func(k *Leg) {
			for range maxNotes + 1 {
				forge(k, midNote, make([]byte, noteLen)...)
			}
		},
	} {
		a, b := openLegs(t)
		attack(a)
		require.Eventually(t, b.Ended, testenv.Patience(), time.Millisecond, name)
		require.ErrorIs(t, b.News().Err, syscall.EPROTO, name)
	}
}

func TestNotesThatEndThingsPassAFullLink(t *testing.T) {
	a, b := openLegs(t)
	require.True(t, a.SendNote(link.Note{Kind: link.NoteReady}))
	require.True(t, a.SendNote(link.Note{Kind: link.NoteUp}))
	n, err := a.Write(make([]byte, 1<<20), nil)
	require.ErrorIs(t, err, ErrLeft, "nobody reads")

	// The peer's engine takes nothing in from here on, as in a stopped process.
	b.c.mu.Lock()
	for range 2 {
		forge(a, midData)
	}
	for _, kind := range []uint8{link.NoteDown, link.NoteBack, link.NoteRecall} {
		a.PostNote(link.Note{Kind: kind})
	}
	a.c.mu.Lock()
	queued := len(a.c.anchored.queue)
	a.c.mu.Unlock()
	b.c.mu.Unlock()
	require.Zero(t, queued)

	news := b.News()
	require.NoError(t, news.Err)
	require.Len(t, news.Notes, 5)
	require.Equal(t, n, news.Unread)
}
