package stream

import (
	"errors"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
)

// rawRig returns one whose listener's end is raw, and has invited a run.
func rawRig(t *testing.T) *rig {
	r := newRig(t, "local", nil)
	s, reader := r.ends[0], r.ends[1]
	reader.mu.Lock()
	reader.exposure.raw = true
	reader.mu.Unlock()
	r.until(t, func() bool { return state(s).Out.Raw && state(s).MayRise() })
	return r
}

// readsDescriptor checks that the socket alone gives b, and then the end.
func readsDescriptor(t *testing.T, s *Stream, b []byte) {
	require.NoError(t, s.anchor.SetDeadline(time.Time{}))
	together(t, func() error { return errors.Join(expect(s.anchor, b), expectEOF(s.anchor)) })
}

func TestRawReadMissesNothingOfAWriterThatEnds(t *testing.T) {
	for name, end := range map[string]func(*Stream){"exit": exit, "Close": func(s *Stream) { _ = s.Close() }} {
		t.Run(name, func(t *testing.T) {
			r, b := rawRig(t), noise(1, pieceLen)
			s, reader := r.ends[0], r.ends[1]
			// So the kernel would not take these bytes from the program.
			require.NoError(t, reader.anchor.(*net.TCPConn).SetReadBuffer(32<<10))
			require.NoError(t, host.Control(s.socket, func(fd int) error {
				return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 1)
			}))
			reader.mu.Lock() // so it asks for nothing back
			defer reader.mu.Unlock()
			before := s.history.wentBack.Sent
			together(t, func() error { _, err := s.Write(b); return err })
			require.Greater(t, s.history.wentBack.Sent, before)
			end(s)
			readsDescriptor(t, reader, b)
		})
	}
}

func TestNoMoreThanAPieceGoesBack(t *testing.T) {
	r, b := rawRig(t), noise(1, 2*pieceLen)
	s, reader := r.ends[0], r.ends[1]
	reader.mu.Lock()
	defer reader.mu.Unlock()
	before := s.history.wentBack.Sent
	together(t, func() error {
		_, err := s.WriteBuffers([][]byte{b[:10], nil, b[10:pieceLen], b[pieceLen:]})
		return errors.Join(err, s.CloseWrite())
	}, func() error { return errors.Join(reader.anchor.SetDeadline(time.Time{}), expect(reader.anchor, b)) })
	// A beat may have taken the start of the piece to the anchor.
	require.Contains(t, []uint64{pieceLen, pieceLen - beatLen}, s.history.wentBack.Sent-before)
}

func TestControlWritesBehindAWriteThatWaits(t *testing.T) {
	r := rawRig(t)
	s, reader := r.ends[0], r.ends[1]
	reader.mu.Lock()
	defer reader.mu.Unlock()
	before := s.Status().Counters.BytesSent
	together(t, func() error { return send(s, []byte{1}, 0, 1) }, func() error {
		for s.Status().Counters.BytesSent == before && !host.Readable(reader.socket) {
			runtime.Gosched()
		}
		return s.RawControl(func(fd uintptr) { _, _ = unix.Write(int(fd), []byte{2}) })
	})
	require.NoError(t, s.CloseWrite())
	readsDescriptor(t, reader, []byte{1, 2})
}

func TestShutdownPastAWriteThatWaitsLosesNothingSilently(t *testing.T) {
	r := rawRig(t)
	s, reader := r.ends[0], r.ends[1]
	s.Expose()
	reader.mu.Lock()
	defer reader.mu.Unlock()
	before, written := s.Status().Counters.BytesSent, make(chan error, 1)
	go func() { written <- send(s, []byte{1}, 0, 1) }()
	for s.Status().Counters.BytesSent == before && !host.Readable(reader.socket) {
		runtime.Gosched()
	}
	require.NoError(t, host.Control(s.socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }))
	if <-written == nil {
		readsDescriptor(t, reader, []byte{1})
	}
}

func TestAWriteThatWaitsInVainSparesOtherStreamsTheirWaits(t *testing.T) {
	stalled, other := rawRig(t), rawRig(t)
	stalled.settings.Moves, other.settings.Moves = config.MoveWhenLively, config.MoveWhenLively
	waryUntil.Store(nil)
	t.Cleanup(func() { waryUntil.Store(nil) })
	stalled.until(t, func() bool { return waryUntil.Load() != nil })
	require.NotNil(t, waryUntil.Swap(new(time.Now().Add(time.Hour))))
	other.ends[0].policy.lastOnAnchor = time.Now().Add(time.Hour) // so that no gap keeps it down
	require.NoError(t, send(other.ends[0], noise(1, 10), 1, 1))
	require.Equal(t, move.Welcome, state(other.ends[0]).Out.Permit, "no run has used the invitation")
}

func TestWritesThatWaitInVainKeepToTheAnchor(t *testing.T) {
	r := rawRig(t)
	s := r.ends[0]
	r.settings.Moves = config.MoveWhenLively
	s.lockstep.pause = longestPause
	r.until(t, func() bool { return !s.lockstep.riseAt.IsZero() })
	r.until(t, func() bool { return state(s).MayRise() })
	require.NoError(t, send(s, noise(1, 100), 1, 1))
	require.Equal(t, move.Welcome, state(s).Out.Permit, "no run has used the invitation")
}
