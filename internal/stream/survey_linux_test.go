package stream

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func isPolled(s *Stream) bool { return errors.Is(s.Status().Why, errPolled) }

// receivesByTCP checks that each byte for the listener's end is on its socket before any Read.
func receivesByTCP(t *testing.T, r *rig) {
	s := r.ends[1]
	before := s.Status().Paths[config.TCP].Received
	for range 50 {
		require.NoError(t, r.exchange())
		require.True(t, state(s).In.Plain())
	}
	require.Equal(t, before+50, s.Status().Paths[config.TCP].Received)
	r.until(t, func() bool { return state(s).Out.Phase == move.OnLink })
}

func TestSocketThatControlAddsToAnEpollSetReceivesByTCP(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		for _, moved := range []bool{false, true} {
			r := newRig(t, kind, nil)
			if moved {
				putOnLink(t, r, nil)
			}
			require.NoError(t, r.ends[1].RawControl(func(uintptr) { epollOf(t, r.ends[1], unix.EPOLLIN) }))
			eventually(t, "the end of the run", func() bool { return state(r.ends[1]).In.Plain() })
			receivesByTCP(t, r)
			r.until(t, func() bool { return isPolled(r.ends[1]) })
			require.False(t, isPolled(r.ends[0]))
		}
	}, "local", "remote")
}

func TestSocketThatJoinsAnEpollSetUnseenComesToReceiveByTCP(t *testing.T) {
	t.Parallel()
	r := newRig(t, "local", nil)
	s := r.ends[1]
	s.Expose()
	r.moveUp(t)
	epollOf(t, s, unix.EPOLLIN)
	r.until(t, func() bool { return isPolled(s) })
	receivesByTCP(t, r)
}

// A processor that is taken away makes a Control long, so one of several must do.
func TestShortControlLeavesTheRunAlone(t *testing.T) {
	r := newRig(t, "local", nil)
	s, kept := r.ends[1], false
	r.until(t, func() bool {
		if !holdOnLink(r.ends[0]) || !holdOnLink(s) {
			return false
		}
		require.NoError(t, s.RawControl(func(uintptr) {}))
		kept = holdOnLink(s)
		return kept
	})
	require.True(t, kept)
}

func TestControlBeforeEachReadLetsARunBegin(t *testing.T) {
	r := newRig(t, "local", nil)
	s := r.ends[1]
	r.moveUp(t)
	cause(s, move.Recall)
	eventually(t, "the end of the run", func() bool { return state(s).In.Plain() })
	eventually(t, "an invitation", func() bool {
		err := errors.Join(send(r.ends[0], []byte{1}, 0, 1), s.RawControl(func(uintptr) {}), expect(s, []byte{1}))
		return err == nil && !state(s).In.Plain()
	})
}

func TestBytesWakeAControlThatWaitsForThem(t *testing.T) {
	r := newRig(t, "local", nil)
	putOnLink(t, r, nil) // so no patience runs out
	s := r.ends[1]
	require.NoError(t, s.RawControl(func(uintptr) {
		require.NoError(t, send(r.ends[0], []byte{1}, 0, 1))
		eventually(t, "the byte", func() bool { return host.Readable(s.socket) })
	}))
	require.NoError(t, expect(s, []byte{1}))
}

func TestSocketThatIsPolledComesToReceiveByTCP(t *testing.T) {
	for name, wait := range map[string]func(s *Stream) error{
		"in Control": func(s *Stream) error { return pollInControl(s, pollFor["select"]) },
		"outside it": func(s *Stream) error {
			return s.socket.Control(func(fd uintptr) { pollFor["poll"](int(fd), testenv.Patience()) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "local", nil)
			s := r.ends[1]
			s.Expose()
			// A look at the threads may come too soon after another.
			for start := time.Now(); !isPolled(s); {
				require.Less(t, time.Since(start), testenv.Patience())
				r.moveUp(t)
				together(t, func() error { return errors.Join(wait(s), expect(s, []byte{1})) }, func() error {
					time.Sleep(5 * longControl)
					return send(r.ends[0], []byte{1}, 0, 1)
				})
			}
			eventually(t, "the end of the run", func() bool { return state(s).In.Plain() })
			receivesByTCP(t, r)
		})
	}
}

func copyOf(t *testing.T, s *Stream) (copied int) {
	var err error
	require.NoError(t, s.RawControl(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }))
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(copied) })
	return copied
}

func TestWritesThroughACopyKeepTheirPlace(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		// The copy is used before a survey has found it, or after.
		for _, found := range []bool{false, true} {
			r := newRig(t, kind, nil)
			putOnLink(t, r, nil)
			s := r.ends[0]
			require.NoError(t, s.RawControl(func(uintptr) {})) // so the next is not worth a survey of its own
			fd := copyOf(t, s)
			if found {
				r.until(t, func() bool { return errors.Is(s.Status().Why, errPinned) })
			}
			for b := range byte(3) {
				require.NoError(t, send(s, []byte{2 * b}, 0, 1))
				_, err := unix.Write(fd, []byte{2*b + 1})
				require.NoError(t, err)
			}
			together(t, func() error { return errors.Join(expect(r.ends[1], []byte{0, 1, 2, 3, 4, 5}), r.exchange()) })
		}
	}, "local", "remote")
}

func TestWritesGoRoundTheMachineAgainAfterControl(t *testing.T) {
	r := newRig(t, "local", nil)
	s := r.ends[0]
	for range 2 {
		require.NoError(t, s.RawControl(func(uintptr) {}))
		r.until(t, func() bool { return s.writeTo.Load() != nil })
		require.NotEqual(t, tcp, s.Status().Chosen)
	}
}
