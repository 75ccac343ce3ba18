package stream

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestBytesAfterTheMoveStayOffTheAnchor(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		s, b := r.ends[0], noise(1, 5000)
		putOnLink(t, r, b)
		together(t, func() error { return expect(r.ends[1], b) })
		at, err := host.TCPOffsets(s.socket, true)
		require.NoError(t, err)
		require.Equal(t, s.Status().Paths[config.TCP].Sent, at.Written)
		st := r.ends[1].Status()
		require.GreaterOrEqual(t, st.Paths[st.Chosen].Received, uint64(len(b)))
	}, "local", "remote")
}

// A peer with Nagle's rule would otherwise wait for the kernel's timer.
func TestWriterOnTheLinkAcknowledgesAtOnce(t *testing.T) {
	r := newRig(t, "local", nil)
	s := r.ends[0]
	r.moveUp(t)
	cause(s, move.Leave)
	require.NoError(t, host.Control(s.socket, func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0) }))
	r.moveUp(t)
	require.NoError(t, host.Control(s.socket, func(fd int) error {
		quick, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK)
		require.Equal(t, 1, quick)
		return err
	}))
}

func TestSettledStreamAllocatesNothing(t *testing.T) {
	r, b := newRig(t, "local", nil), make([]byte, 5000)
	putOnLink(t, r, b)
	require.NoError(t, expect(r.ends[1], b))
	for _, size := range []int{64, len(b)} {
		require.Zero(t, testing.AllocsPerRun(200, func() {
			_, _ = r.ends[0].Write(b[:size])
			_, _ = r.ends[1].Read(b)
		}))
	}
	require.Equal(t, move.OnLink, state(r.ends[0]).Out.Phase)
}

func TestRunOnTheAnchorAllocatesNothing(t *testing.T) {
	r, b := newRig(t, "local", nil), make([]byte, 2000)
	r.moveUp(t)
	s := r.ends[0]
	cause(s, move.Bypassed)
	r.until(t, func() bool { return state(r.ends[1]).In.Phase == move.Inviting })
	require.Zero(t, testing.AllocsPerRun(200, func() {
		_, _ = s.Write(b)
		_, _ = r.ends[1].Read(b)
	}))
}

func TestWriterLeavesAFullLinkAndComesBack(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r, b := newRig(t, kind, nil), noise(1, 1<<20)
		r.moveUp(t)
		together(t, func() error { return send(r.ends[0], b, 1, 30_000) })
		require.Zero(t, r.ends[1].Status().Counters.MemoryHeld>>19, "a link holds only its own buffers")
		together(t, func() error { return expect(r.ends[1], b) })
		r.moveUp(t)
		require.Equal(t, 1, r.ends[0].history.links)
	}, "local", "remote", "read", "write")
}

func TestSmallWritesThatNothingAnswersTakeTheAnchor(t *testing.T) {
	r, b := newRig(t, "remote", nil), noise(1, 64)
	r.moveUp(t)
	for range oneWayScore + 1 {
		together(t, func() error { return send(r.ends[0], b, 1, 1<<20) }, func() error { return expect(r.ends[1], b) })
	}
	require.NotEqual(t, move.OnLink, state(r.ends[0]).Out.Phase)
	r.moveUp(t)
}

// converse has each end send n bytes and then finish in its own way, while it
// checks the other's. The dialer half-closes, and the acceptor closes.
func converse(t *testing.T, r *rig, seed uint64, n int) {
	t.Helper()
	a, b := r.ends[0], r.ends[1]
	there, back, last := noise(seed, n), noise(seed+1, n), noise(seed+2, 3000)
	together(t,
		func() error { return errors.Join(send(a, there, seed, 12_000), a.CloseWrite()) },
		func() error { return errors.Join(expect(a, back), expect(a, last), expectEOF(a)) },
		func() error {
			sent := make(chan error)
			go func() { sent <- send(b, back, seed+1, 12_000) }()
			return errors.Join(expect(b, there), expectEOF(b), <-sent, send(b, last, seed, 3000), b.Close())
		})
}

// Package move explores the decisions. This shows that the engine keeps the promises on
// which they rest, wherever the link is cut.
func TestLinkCutAtEveryStep(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		seed, _ := testenv.Seed(t)
		var (
			running sync.WaitGroup
			slots   = make(chan struct{}, 32)
			uncut   atomic.Int32
			resent  atomic.Int32
		)
		for step := 1; uncut.Load() < 8 && !t.Failed(); step++ {
			slots <- struct{}{}
			running.Go(func() {
				defer func() { <-slots }()
				t.Run(fmt.Sprint(step), func(t *testing.T) {
					r := newRig(t, kind, func(r *rig) {
						cfg := r.config(0)
						cfg.Seed, cfg.BreakAt, cfg.Mischief = seed+uint64(step), step, 0.05
						cfg.Delay = time.Duration(step%2) * 300 * time.Microsecond
						r.config = func(int) memlink.Config { return cfg }
					})
					cut := func() bool { return r.link(0) != nil && r.link(0).Steps() >= step }
					r.until(t, func() bool { return cut() || r.isUp() })
					converse(t, r, seed+uint64(step), 24_000)
					if !cut() {
						uncut.Add(1)
					}
					if r.ends[0].Status().Paths[config.TCP].Sent > 1000 {
						resent.Add(1)
					}
				})
			})
		}
		running.Wait()
		require.Positive(t, resent.Load(), "no cut came in the middle of the traffic")
	}, "remote", "read", "write")
}

func TestPeerThatMovesTwiceBreaksTheStream(t *testing.T) {
	r := newRig(t, "local", nil)
	r.moveUp(t)
	r.ends[0].leg.PostNote(link.Note{Kind: link.NoteUp, Offset: 1 << 40})
	for range 2 {
		together(t, func() error { return endsWith(r.ends[1], syscall.EPROTO) })
	}
}

func endsWith(s *Stream, want error) error {
	if _, err := io.ReadAll(struct{ io.Reader }{s}); !errors.Is(err, want) {
		return fmt.Errorf("want %w, got %s", want, fmt.Sprint(err))
	}
	return nil
}

func TestResetOfTheAnchorEndsAStreamOnALink(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		r.moveUp(t)
		r.ends[0].socket.dissolve()
		together(t, func() error { return endsWith(r.ends[1], syscall.ECONNRESET) })
	}, "local", "remote")
}

func TestWriteFailsOnceReadHasGivenAReset(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		r.moveUp(t)
		s := r.ends[0]
		s.mu.Lock()
		s.policy.inviteAt = time.Now().Add(time.Hour)
		s.mu.Unlock()
		cause(s, move.Recall)
		r.until(t, func() bool { return state(s).In.Plain() && state(s).Out.Phase == move.OnLink })
		for _, end := range r.ends {
			end.mu.Lock()
			end.watch.stop(end.socket) // as if its goroutine were late
			end.mu.Unlock()
		}
		r.ends[1].socket.dissolve()
		require.NoError(t, endsWith(s, syscall.ECONNRESET))
		_, err := s.Write([]byte{7})
		require.ErrorIs(t, err, syscall.EPIPE)
	}, "local", "remote")
}

func TestDeadlineFollowsTheStream(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		s := r.ends[1]
		timesOut := func() {
			require.NoError(t, s.SetReadDeadline(time.Now().Add(5*time.Millisecond)))
			_, err := s.Read(make([]byte, 1))
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NoError(t, s.SetReadDeadline(time.Time{}))
		}
		timesOut()
		r.moveUp(t)
		timesOut()
		require.NoError(t, s.Detach())
		timesOut()
		require.NoError(t, r.exchange())
	}, "local", "remote")
}

// A stream that is back on TCP for good closes as TCP does, and leaves nothing behind.
func TestCloseAfterAFailureDoesNotWaitForTheReader(t *testing.T) {
	r := newRig(t, "remote", nil)
	r.moveUp(t)
	require.NoError(t, r.ends[0].Detach())
	require.NoError(t, r.ends[0].SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	b := noise(1, 32<<20)
	n, err := r.ends[0].Write(b)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	together(t, r.ends[0].Close)
	require.ErrorIs(t, r.ends[0].anchor.Close(), net.ErrClosed)
	together(t, func() error { return errors.Join(expect(r.ends[1], b[:n]), expectEOF(r.ends[1])) })
}

// A direction that has only moved down is not shut, so the peer's bytes are no reason
// for the reset that follows CloseRead and CloseWrite together.
func TestCloseReadAfterAMoveDownStillReads(t *testing.T) {
	r := newRig(t, "local", nil)
	r.moveUp(t)
	a, b := r.ends[0], r.ends[1]
	require.NoError(t, a.RawWrite(func(uintptr) bool { return true }))
	require.NoError(t, a.CloseRead())
	_, err := b.Write([]byte("late"))
	require.NoError(t, err)
	require.NoError(t, expect(a, []byte("late")))
}
