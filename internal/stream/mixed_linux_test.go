package stream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// writeAnyhow writes some of p, in one of the ways that a program can.
func writeAnyhow(s *Stream, p []byte, rng *rand.Rand) (int, error) {
	switch rng.IntN(5) {
	case 0:
		half := len(p) / 2
		return s.WriteBuffers([][]byte{p[:half], p[half:]})
	case 1:
		return s.Fill(len(p), func(b []byte) int { return copy(b, p) })
	case 2:
		return withShortDeadline(s.SetWriteDeadline, rng, func() (int, error) { return s.Write(p) })
	}
	return s.Write(p)
}

// readAnyhow reads into p, in one of the ways that a program can.
func readAnyhow(s *Stream, p []byte, rng *rand.Rand) (n int, err error) {
	switch rng.IntN(5) {
	case 0:
		if n, err := s.Drain(func(b []byte) int { return copy(p, b) }); !errors.Is(err, errNothingToLend) {
			return n, err
		}
	case 1:
		failed := s.RawRead(func(fd uintptr) bool {
			n, err = syscall.Read(int(fd), p)
			return !errors.Is(err, syscall.EAGAIN)
		})
		if n == 0 && err == nil {
			err = io.EOF
		}
		return max(n, 0), cmp.Or(failed, err)
	case 2:
		return withShortDeadline(s.SetReadDeadline, rng, func() (int, error) { return s.Read(p) })
	}
	return s.Read(p)
}

// withShortDeadline excuses a timeout of this call, and of no later one.
func withShortDeadline(set func(time.Time) error, rng *rand.Rand, call func() (int, error)) (int, error) {
	if err := set(time.Now().Add(time.Duration(rng.IntN(200)-50) * time.Microsecond)); err != nil {
		return 0, err
	}
	n, err := call()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return n, cmp.Or(err, set(time.Time{}))
}

func TestEveryKindOfCallWhileMoving(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		seed, _ := testenv.Seed(t)
		r := newRig(t, kind, func(r *rig) {
			cfg := r.config(0)
			cfg.Seed, cfg.Mischief = seed, 0.05
			r.config = func(int) memlink.Config { return cfg }
		})
		r.moveUp(t)
		go r.stir(t.Context(), seed)
		var calls []func() error
		for i := range r.ends {
			from, to, data := r.ends[i], r.ends[1-i], noise(seed+uint64(i), 4<<20)
			calls = append(calls, func() error {
				for rest, rng := data, rand.New(rand.NewPCG(seed, uint64(i))); len(rest) > 0; {
					n, err := writeAnyhow(from, rest[:min(len(rest), 1+rng.IntN(8000))], rng)
					if rest = rest[n:]; err != nil {
						return fmt.Errorf("writing, with %d bytes left: %w", len(rest), err)
					}
					if rng.IntN(50) == 0 {
						time.Sleep(100 * time.Microsecond)
					}
				}
				return from.CloseWrite()
			}, func() error {
				buf := make([]byte, 8000)
				for rest, rng := data, rand.New(rand.NewPCG(seed, uint64(2+i))); ; {
					n, err := readAnyhow(to, buf[:1+rng.IntN(len(buf))], rng)
					if !bytes.HasPrefix(rest, buf[:n]) {
						return fmt.Errorf("wrong bytes, with %d left", len(rest))
					}
					if rest = rest[n:]; errors.Is(err, io.EOF) && len(rest) == 0 {
						return nil
					} else if err != nil {
						return fmt.Errorf("reading, with %d bytes left: %w", len(rest), err)
					}
				}
			})
		}
		together(t, calls...)
		for _, s := range r.ends {
			st := s.Status()
			require.Positive(t, st.Paths[st.Offered].Sent)
			require.EqualValues(t, st.Counters.BytesSent, st.Paths[st.Offered].Sent+st.Paths[config.TCP].Sent)
		}
	}, "local", "remote", "read", "write")
}

// stir ends runs, recalls bytes and breaks remote links at random.
func (r *rig) stir(ctx context.Context, seed uint64) {
	for rng := rand.New(rand.NewPCG(seed, 9)); ctx.Err() == nil; time.Sleep(time.Duration(rng.IntN(2000)) * time.Microsecond) {
		switch s, n := r.ends[rng.IntN(2)], rng.IntN(16); {
		case n == 0 && r.trunk == nil:
			r.mu.Lock()
			r.links[len(r.links)-1].Break()
			r.mu.Unlock()
		case n < 5:
			cause(s, move.Recall)
		case n < 8:
			_ = s.RawControl(func(uintptr) {})
		case n < 12:
			cause(s, move.Leave)
		default:
			s.onSilence()
		}
	}
}

// As on TCP, what the peer sends after File is the copy's to read, and closing the
// original does nothing to the socket.
func TestCloseAfterDetachLeavesTheSocketAlone(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		r.moveUp(t)
		s, peer := r.ends[0], r.ends[1]
		together(t, s.Detach)
		file, err := s.anchor.(*net.TCPConn).File()
		require.NoError(t, err)
		heir, err := net.FileConn(file)
		require.NoError(t, errors.Join(err, file.Close()))
		defer heir.Close()

		_, err = peer.Write([]byte("question"))
		require.NoError(t, err)
		require.Eventually(t, func() bool { return s.socket.waiting() > 0 }, testenv.Patience(), time.Millisecond)
		require.NoError(t, s.Close())

		answer := noise(1, 1<<20)
		together(t, func() error {
			if err := expect(heir, []byte("question")); err != nil {
				return err
			}
			_, err := heir.Write(answer)
			return errors.Join(err, heir.Close())
		}, func() error { return errors.Join(expect(peer, answer), expectEOF(peer)) })
	}, "local", "remote")
}

func TestCleanCloseIsNoMoveDown(t *testing.T) {
	for range 20 {
		r := newRig(t, "remote", nil)
		r.moveUp(t)
		require.NoError(t, r.exchange())
		s, peer := r.ends[0], r.ends[1]
		together(t, s.Close, func() error { return errors.Join(expectEOF(peer), peer.Close()) })
		require.Len(t, s.Status().Moves, 1)
		require.Len(t, peer.Status().Moves, 1)
	}
}
