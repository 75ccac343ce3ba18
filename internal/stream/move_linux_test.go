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

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func TestBytesAfterTheMoveStayOffTheAnchor(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		r.moveUp(t)
		before, err := host.TCPOffsets(r.ends[0].raw, true)
		require.NoError(t, err)
		b := noise(1, 100_000)
		together(t, func() error { return send(r.ends[0], b, 1, 20_000) }, func() error { return expect(r.ends[1], b) })
		after, err := host.TCPOffsets(r.ends[0].raw, true)
		require.NoError(t, err)
		require.Equal(t, before, after)
		require.Equal(t, r.ends[0].out.offset, after.Written)
		st := r.ends[1].Status()
		require.GreaterOrEqual(t, st.Paths[st.Chosen].Received, uint64(len(b)))
	}, "local", "remote", "read", "write")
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

// The link is cut at every step: of the proof, the move, the traffic and the close.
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

func TestMovesAtRandom(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		seed, _ := testenv.Seed(t)
		r := newRig(t, kind, func(r *rig) {
			r.settings.Moves = config.MoveAtRandom
			cfg := r.config(0)
			cfg.Mischief = 0.05
			r.config = func(n int) memlink.Config { cfg.Seed = seed + uint64(n); return cfg }
		})
		for round := uint64(0); r.link(testenv.Scale(12, 3)) == nil; round++ {
			there, back := noise(seed+round, 50_000), noise(seed-round, 50_000)
			together(t,
				func() error { return send(r.ends[0], there, seed+round, 12_000) }, func() error { return expect(r.ends[1], there) },
				func() error { return send(r.ends[1], back, seed-round, 12_000) }, func() error { return expect(r.ends[0], back) })
		}
		converse(t, r, seed, 50_000)
		st := r.ends[0].Status()
		require.Positive(t, st.Paths[st.Offered].Sent)
	}, "local", "remote", "read", "write")
}

func TestOneWayStreamComesBack(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote", nil)
	go func() { _, _ = io.Copy(io.Discard, struct{ io.Reader }{r.ends[1]}) }()
	for n := range 2 {
		testenv.Eventually(t, func() error {
			if _, err := r.ends[0].Write(make([]byte, 100)); err != nil || r.link(n) != nil && r.ends[0].Status().Sending == config.RDMA {
				return err
			}
			return errors.New("the stream is on TCP")
		})
		r.link(n).Break()
	}
}

// die ends a stream as the kernel does when its process is killed.
func die(s *Stream, p *memlink.Pair, cutFirst bool) {
	s.turn.Lock() // for good, so that nothing more is sent
	s.closed.Store(true)
	if cutFirst {
		p.Break()
	}
	s.anchor.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leg.watch.stop(s.raw)
	s.leg.carrier.Cut(errForced)
}

func TestPeerDies(t *testing.T) {
	b := noise(1, 50_000)
	settled := func(t *testing.T) *rig {
		r := newRig(t, "remote", nil)
		r.moveUp(t)
		together(t, func() error { return send(r.ends[0], b, 1, 5000) }, func() error { return expect(r.ends[1], b) })
		testenv.Eventually(t, func() error {
			if !r.ends[0].leg.carrier.State().Settled || r.ends[0].linger.set.Load() {
				return errors.New("the bytes are not acknowledged")
			}
			return nil
		})
		return r
	}
	t.Run("with nothing in flight", func(t *testing.T) {
		r := settled(t)
		die(r.ends[0], r.link(0), false)
		together(t, func() error { return expectEOF(r.ends[1]) })
	})
	t.Run("while the link is dead", func(t *testing.T) {
		r := settled(t)
		die(r.ends[0], r.link(0), true)
		together(t, func() error { return endsWith(r.ends[1], syscall.ECONNRESET) })
	})
	t.Run("with bytes in flight", func(t *testing.T) {
		r := settled(t)
		s := r.ends[0]
		s.turn.Lock()
		s.keep(s.out.link, b) // as if the link had taken them
		s.turn.Unlock()
		require.Zero(t, host.Linger(s.raw))
	})
}

func TestPeerThatMovesTwiceBreaksTheStream(t *testing.T) {
	r := newRig(t, "local", nil)
	r.moveUp(t)
	require.True(t, r.ends[0].leg.carrier.SendNote(link.Note{Kind: noteUp, Offset: 1 << 40}))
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
		dissolve(r.ends[0].raw)
		together(t, func() error { return endsWith(r.ends[1], syscall.ECONNRESET) })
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
