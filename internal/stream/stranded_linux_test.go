package stream

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// epollOf returns a function that reports whether a program's own set wakes for s within a time.
func epollOf(t *testing.T, s *Stream, events uint32) func(time.Duration) bool {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(set) })
	wish := unix.EpollEvent{Events: events, Fd: -7, Pad: 9}
	require.NoError(t, host.Control(s.socket, func(fd int) error { return unix.EpollCtl(set, unix.EPOLL_CTL_ADD, fd, &wish) }))
	return func(limit time.Duration) bool {
		got := make([]unix.EpollEvent, 2)
		n, err := unix.EpollWait(set, got, int(limit.Milliseconds()))
		for errors.Is(err, unix.EINTR) {
			n, err = unix.EpollWait(set, got, int(limit.Milliseconds()))
		}
		require.NoError(t, err)
		for _, e := range got[:n] {
			require.Equal(t, unix.EpollEvent{Events: e.Events, Fd: wish.Fd, Pad: wish.Pad}, e)
		}
		return n > 0
	}
}

// strand leaves b unread on a link that has failed.
func strand(t *testing.T, b []byte) *rig {
	r := newRig(t, "remote", nil)
	putOnLink(t, r, b)
	r.link(0).Break()
	return r
}

func TestStrandedBytesWakeTheProgramsOwnEpoll(t *testing.T) {
	for _, events := range []uint32{unix.EPOLLIN, unix.EPOLLIN | unix.EPOLLET} {
		r := strand(t, []byte{1, 2, 3})
		s := r.ends[1]
		wakes := epollOf(t, s, events)
		for b := range byte(3) {
			require.True(t, wakes(testenv.Patience()))
			require.NoError(t, expect(s, []byte{b + 1}))
		}
		require.False(t, wakes(20*time.Millisecond), "nothing is left to read")
		require.NoError(t, r.exchange())
	}
}

func TestBytesOfAStoppedWriterWakeTheProgramsOwnEpoll(t *testing.T) {
	r := newRig(t, "shm", nil)
	putOnLink(t, r, []byte{1, 2})
	s := r.ends[1]
	wakes := epollOf(t, s, unix.EPOLLIN)
	r.ends[0].mu.Lock() // so it answers no recall
	defer r.ends[0].mu.Unlock()
	s.leg.SetPatience(shortPatience)
	for b := range byte(2) {
		require.True(t, wakes(testenv.Patience()))
		require.NoError(t, errors.Join(expect(s, []byte{b + 1}), s.RawControl(func(uintptr) {})))
	}
}

func awaitAlarm(t *testing.T, s *Stream) {
	eventually(t, "the alarm", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.stranded.alarm.ringing()
	})
}

func TestCloseAndControlTakeTheWakeUpBack(t *testing.T) {
	s := strand(t, []byte{1}).ends[1]
	wakes := epollOf(t, s, unix.EPOLLIN)
	awaitAlarm(t, s)
	require.NoError(t, s.RawControl(func(uintptr) { require.False(t, wakes(0)) }))
	awaitAlarm(t, s)
	require.NoError(t, s.Close())
	require.False(t, wakes(0))
}

func TestStrandedBytesUseUpAOneShotOnlyByAnEvent(t *testing.T) {
	for _, waits := range []bool{true, false} {
		r := strand(t, []byte{1})
		s := r.ends[1]
		wakes := epollOf(t, s, unix.EPOLLIN|unix.EPOLLONESHOT)
		awaitAlarm(t, s)
		require.True(t, !waits || wakes(testenv.Patience()))
		require.NoError(t, errors.Join(expect(s, []byte{1}), send(r.ends[0], []byte{2}, 0, 1)))
		eventually(t, "the next byte", func() bool { return host.Readable(s.socket) })
		require.Equal(t, !waits, wakes(0))
	}
}

// pollFor waits in poll or select for fd's input, and reports whether that came within limit.
var pollFor = map[string]func(fd int, limit time.Duration) bool{
	"poll": func(fd int, limit time.Duration) bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(limit.Milliseconds()))
		return n > 0
	},
	"select": func(fd int, limit time.Duration) bool {
		var set unix.FdSet
		set.Set(fd)
		timeout := unix.NsecToTimeval(limit.Nanoseconds())
		n, _ := unix.Select(fd+1, &set, nil, nil, &timeout)
		return n > 0
	},
}

// pollInControl returns once a call in Control has said that s has input.
func pollInControl(s *Stream, polls func(int, time.Duration) bool) error {
	return s.RawControl(func(fd uintptr) {
		for woke := false; !woke; {
			woke = polls(int(fd), testenv.Patience())
		}
	})
}

func TestStrandedBytesWakePollAndSelect(t *testing.T) {
	for name, polls := range pollFor {
		t.Run(name, func(t *testing.T) {
			r := strand(t, []byte{1, 2, 3})
			s, stop := r.ends[1], make(chan struct{})
			var written int64
			together(t, func() (err error) {
				defer close(stop)
				for b := range byte(3) {
					err = errors.Join(err, pollInControl(s, polls), expect(s, []byte{b + 1}))
				}
				return err
			}, func() error {
				// Writes meet the stand-in, and must get past it.
				for ; ; written++ {
					select {
					case <-stop:
						return nil
					case <-time.After(100 * time.Microsecond):
					}
					if _, err := s.Write([]byte{byte(written)}); err != nil {
						return err
					}
				}
			})
			for i := range written {
				require.NoError(t, expect(r.ends[0], []byte{byte(i)}))
			}
			require.NoError(t, r.exchange())
			require.NoError(t, s.RawControl(func(fd uintptr) {
				flags, err := unix.FcntlInt(fd, unix.F_GETFD, 0)
				require.NoError(t, err)
				require.Equal(t, unix.FD_CLOEXEC, flags)
				require.False(t, polls(int(fd), 20*time.Millisecond), "nothing is left to read")
			}))
		})
	}
}

func TestStrandedBytesResetOnlyAProgramThatPollsACopy(t *testing.T) {
	slow, busy, copied := strand(t, []byte{1}), strand(t, []byte{1}), strand(t, []byte{1}).ends[1]
	wakes, fd := epollOf(t, busy.ends[1], unix.EPOLLIN), copyOf(t, copied)
	together(t, func() error {
		for woke := false; !woke; {
			woke = pollFor["poll"](fd, testenv.Patience())
		}
		return errors.Join(expect(copied, []byte{1}), endsWith(copied, syscall.ECONNRESET))
	}, func() error {
		for start := time.Now(); time.Since(start) < hopelessAfter+4*lookEvery; {
			wakes(lookEvery)
		}
		return nil
	})
	for _, r := range []*rig{slow, busy} {
		require.NoError(t, errors.Join(expect(r.ends[1], []byte{1}), r.exchange()))
	}
}

func TestControlSaysThatBytesAreStranded(t *testing.T) {
	t.Parallel()
	r := strand(t, []byte{1})
	s := r.ends[1]
	eventually(t, "stranded bytes", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.stranded.since = time.Now().Add(-hopelessAfter)
		return s.stranded.timer != nil
	})
	require.NoError(t, s.RawControl(func(uintptr) {}), "one call may just set an option")
	require.ErrorIs(t, s.RawControl(func(uintptr) {}), errUnreadInLink)
	require.NoError(t, errors.Join(expect(s, []byte{1}), r.exchange(), s.RawControl(func(uintptr) {})))
}
