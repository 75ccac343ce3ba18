package stream

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// resetByPeer returns a stream that has moved, and whose peer has then written last
// and reset it.
func resetByPeer(t *testing.T, kind string, last []byte) *Stream {
	r := newRig(t, kind, nil)
	r.moveUp(t)
	s, peer := r.ends[0], r.ends[1]
	_, err := peer.Write(last)
	require.NoError(t, errors.Join(err, peer.SetLinger(0), peer.Close()))
	testenv.Eventually(t, func() error {
		if at, err := host.TCPOffsets(s.raw, true); err != nil || !at.Ended {
			return errors.Join(err, errors.New("the reset has not arrived"))
		}
		return nil
	})
	return s
}

func TestRawReadThatOnlyWaitsLeavesAReset(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		for _, last := range [][]byte{nil, []byte("last")} {
			s := resetByPeer(t, kind, last)
			require.NoError(t, s.RawRead(func(fd uintptr) bool {
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				return n > 0
			}))
			require.NoError(t, expect(s, last))
			_, err := s.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
		}
	}, "local", "remote")
}

func TestDetachDoesNotHideAReset(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		s := resetByPeer(t, kind, nil)
		read := s.Read
		if s.Detach() == nil {
			read = func(p []byte) (int, error) { return receiveNow(s.raw, p) }
		}
		_, err := read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	}, "local", "remote")
}

func TestShutdownInsideControlBeforeTheMove(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		s, peer := r.ends[0], r.ends[1]
		testenv.Eventually(t, func() error {
			if !s.invited.Load() {
				return errors.New("there is no link yet")
			}
			return nil
		})
		require.NoError(t, s.RawControl(func(fd uintptr) { require.NoError(t, unix.Shutdown(int(fd), unix.SHUT_WR)) }))
		together(t, func() error { return expectEOF(peer) })
		_, err := s.Write([]byte{1})
		require.ErrorIs(t, err, syscall.EPIPE)
		together(t, func() error { return send(peer, noise(1, 5000), 1, 1000) }, func() error { return expect(s, noise(1, 5000)) })
	}, "local", "remote")
}

func TestStaleInvitationMovesNothing(t *testing.T) {
	r := newRig(t, "local", func(r *rig) { r.settings.Moves = config.MoveWhenLively })
	s := r.ends[0]
	s.mu.Lock()
	s.leg = &leg{} // attached, but not ready
	s.mu.Unlock()
	s.invited.Store(true)
	s.turn.Lock()
	s.moveUp()
	s.turn.Unlock()
	s.mu.Lock()
	moved := s.leg.moved
	s.leg = nil
	s.mu.Unlock()
	require.False(t, moved)
}

// expiring is an anchor whose write deadline passes as each Write returns.
type expiring struct {
	Anchor
	after func()
}

func (a *expiring) Write(p []byte) (int, error) {
	defer a.after()
	return a.Anchor.Write(p)
}

func TestWriteBuffersThatHasWrittenEverythingSucceeds(t *testing.T) {
	ends := connect(t)
	defer ends[1].Close()
	anchor := &expiring{Anchor: ends[0]}
	s := New(anchor, Config{Settings: &config.Config{Log: config.Silent}, Pairing: memPairing{}, Dialed: true})
	defer func() { require.NoError(t, s.Close()) }()
	anchor.after = func() { _ = s.SetWriteDeadline(time.Now()) }
	data := noise(1, scratchLen+1)
	together(t, func() error { return expect(ends[1], data) }, func() error {
		_, err := s.WriteBuffers([][]byte{data})
		return err
	})
	_, err := s.WriteBuffers(nil)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
}
