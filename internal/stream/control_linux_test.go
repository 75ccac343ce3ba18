package stream

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
)

func TestControlBeforeEachReadReceivesByTCPWhileThatLasts(t *testing.T) {
	r := newRig(t, "local", func(r *rig) { r.settings.Moves = config.MoveWhenLively })
	r.pair()
	r.moveUp(t)
	s := r.ends[1]
	look := func() {
		require.NoError(t, send(r.ends[0], []byte{1}, 0, 1))
		for found := false; !found; {
			require.NoError(t, s.RawControl(func(uintptr) { found = host.Readable(s.socket) }))
		}
		require.NoError(t, expect(s, []byte{1}))
	}
	eventually(t, "the habit", func() bool { look(); return errors.Is(s.Status().Why, errHabit) && state(s).In.Plain() })
	before := s.Status().Paths[config.TCP].Received
	for range 500 {
		look()
	}
	require.Equal(t, before+500, s.Status().Paths[config.TCP].Received)
	r.moveUp(t)
	require.NoError(t, s.Status().Why)
}

// behindLaterBytes returns a stream whose link has the unread byte 1, and whose anchor has 2.
func behindLaterBytes(t *testing.T) *Stream {
	r := newRig(t, "remote", nil)
	putOnLink(t, r, []byte{1})
	r.ends[0].SetDown(true)
	require.NoError(t, send(r.ends[0], []byte{2}, 0, 1))
	s := r.ends[1]
	eventually(t, "the later byte", func() bool { return host.Readable(s.socket) && state(s).In.Phase == move.RunOver })
	return s
}

func TestControlSaysThatItsReadWasOutOfTurn(t *testing.T) {
	s := behindLaterBytes(t)
	require.NoError(t, s.RawControl(func(uintptr) {}))
	require.ErrorIs(t, s.RawControl(func(fd uintptr) { _, _ = unix.Read(int(fd), make([]byte, 1)) }), errUnreadInLink)
	require.NoError(t, endsWith(s, syscall.ECONNRESET))
}

func TestControlSaysThatItsPeekWasOutOfTurn(t *testing.T) {
	s := behindLaterBytes(t)
	if !s.socket.countPeeks() {
		t.Skip("this kernel's TCP has no SO_PEEK_OFF")
	}
	s.socket.stopCountingPeeks()
	peek := func(fd uintptr) { _, _, _ = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK) }
	require.ErrorIs(t, s.RawControl(peek), errUnreadInLink)
	require.NoError(t, s.RawControl(func(uintptr) { require.NoError(t, expect(s, []byte{1})) }))
	require.NoError(t, errors.Join(s.RawControl(peek), expect(s, []byte{2})))
	require.NotErrorIs(t, s.Status().Why, errPinned)
}

func TestPeeksAtBytesAheadOfTheRunAreLeftAlone(t *testing.T) {
	r := newRig(t, "local", nil)
	putOnLink(t, r, nil)
	w, s := r.ends[0], r.ends[1]
	cause(w, move.Leave)
	eventually(t, "an invitation", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.review()
		return s.invite()
	})
	eventually(t, "its arrival", func() bool { return state(w).MayRise() })
	for _, down := range []bool{true, false, true} {
		w.SetDown(down)
		require.NoError(t, send(w, []byte{1}, 0, 1))
	}
	eventually(t, "both bytes of the anchor", func() bool { return s.socket.waiting() == 2 && s.Unread() == 3 })
	require.NoError(t, s.RawControl(func(fd uintptr) {
		for range 2 {
			n, _, err := unix.Recvfrom(int(fd), make([]byte, 2), unix.MSG_PEEK)
			require.NoError(t, err)
			require.Equal(t, 2, n)
		}
	}))
}
