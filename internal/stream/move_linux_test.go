package stream

import (
	"context"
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

func TestShortConnectionMakesNoLink(t *testing.T) {
	r := newRig(t, "local", func(r *rig) { r.settings.Moves = config.MoveWhenLively })
	for _, s := range r.ends {
		s.mu.Lock()
		s.pairing.born = time.Now().Add(time.Hour) // so that a pause of the test is no age
		s.mu.Unlock()
	}
	for range livelyCalls/2 - 1 {
		require.NoError(t, r.exchange())
	}
	for _, s := range r.ends {
		require.Nil(t, s.pairing.cancel)
	}
	r.moveUp(t)
}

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

func TestStreamComesBackAfterAFailure(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote", nil)
	r.moveUp(t)
	r.link(0).Evict()
	r.until(t, func() bool { return r.ends[0].Status().Sending == config.TCP })
	st := r.ends[0].Status()
	require.Equal(t, config.TCP, st.Chosen)
	require.ErrorIs(t, st.Why, syscall.ENETDOWN)
	r.moveUp(t)
	require.True(t, r.link(0).Closed(0) && r.link(0).Closed(1))

	st = r.ends[0].Status()
	require.Equal(t, config.RDMA, st.Chosen)
	require.Len(t, st.Moves, 3)
	require.Contains(t, st.Moves[1].Cause, "network is down")
	converse(t, r, 1, 50_000)
}

func TestFlappingLinkIsLeftAloneForLonger(t *testing.T) {
	var p pairing
	for _, want := range []time.Duration{2, 4, 8, 16, 32, 64, 128, 256, 300, 300} {
		p.linkFailed(steadyAge-1, config.MoveWhenLively)
		require.Equal(t, want*time.Second, p.hold)
	}
	p.linkFailed(steadyAge, config.MoveWhenLively)
	require.Equal(t, firstHold, p.hold)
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

func TestLinkThroughARelayIsNotUsed(t *testing.T) {
	r := newRig(t, "remote", func(r *rig) { r.binding = [2][]byte{[]byte("dialer to relay"), []byte("relay to acceptor")} })
	r.until(t, func() bool { return r.ends[0].Chosen() == config.TCP && r.ends[1].Chosen() == config.TCP })
	converse(t, r, 1, 50_000)
	for _, s := range r.ends {
		require.Zero(t, s.Status().Paths[config.RDMA])
	}
}

func TestPlainAcceptorLosesNoByteToTheGreeting(t *testing.T) {
	for _, first := range []string{"x", greetingMagic[:5], greetingMagic, string(noise(1, 100))} {
		c := connect(t)
		r := &rig{settings: config.Config{Log: config.Silent}}
		s := New(c[0], Config{Settings: &r.settings, Way: memWay{r, 0, true}, Dialed: true, Greeted: true})
		_, err := io.WriteString(c[1], first)
		require.NoError(t, err)
		together(t, func() error { return expect(s, []byte(first)) })
		require.Equal(t, config.TCP, s.Chosen())
		require.NoError(t, s.Close())
		require.NoError(t, expectEOF(c[1]))
		c[1].Close()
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

// hopeless is a Way whose attempts fail with err, once the channel is closed.
type hopeless struct {
	err   error
	start chan struct{}
}

func (hopeless) Transport() config.Transport { return config.SHM }

func (w hopeless) Meet(context.Context) (Meeting, error) {
	<-w.start
	return Meeting{}, w.err
}

func TestOnlyAnObstacleChangesTheChosenPathOfAnEndingStream(t *testing.T) {
	for failure, want := range map[error]config.Transport{
		ErrNever: config.SHM,
		&config.Unavailable{Cause: "no descriptors", Err: ErrNever}: config.TCP,
	} {
		ends, way := connect(t), hopeless{failure, make(chan struct{})}
		s := New(ends[1], Config{Settings: &config.Config{Log: config.Silent, Moves: config.MoveAtOnce}, Way: way})
		require.NoError(t, ends[0].Close())
		require.NoError(t, expectEOF(s))
		close(way.start)
		testenv.Eventually(t, func() error {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.pairing.cancel != nil {
				return errors.New("the attempt is still running")
			}
			return nil
		})
		require.Equal(t, want, s.Chosen())
		require.NoError(t, s.Close())
	}
}

// The hints name the other adapters, without which a stream cannot move to one.
func TestHintThatComesBeforeWeAreReadyIsHeard(t *testing.T) {
	proven, goOn, heard := make(chan struct{}), make(chan struct{}), make(chan [32]byte, 1)
	r := newRig(t, "remote", func(r *rig) {
		r.meetings[0].Hints = [][32]byte{{7}}
		r.meetings[1].Proven = func() { close(proven); <-goOn }
		r.meetings[1].Hear = func(hint [32]byte) { heard <- hint }
	})
	together(t, func() error { <-proven; return nil })
	s := r.ends[1]
	testenv.Eventually(t, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.leg.hints) == 0 {
			return errors.New("the hint has not come")
		}
		return nil
	})
	require.Empty(t, heard)
	close(goOn)
	together(t, func() error { <-heard; return nil })
}
