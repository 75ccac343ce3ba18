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

func TestStrandedBytesResetOnlyAProgramThatPollsForThem(t *testing.T) {
	slow, busy := strand(t, []byte{1}), strand(t, []byte{1})
	wakes := epollOf(t, busy.ends[1], unix.EPOLLIN)
	var calls []func() error
	for _, polls := range pollFor {
		s := strand(t, []byte{1}).ends[1]
		calls = append(calls, func() error {
			err := s.RawControl(func(fd uintptr) {
				for woke := false; !woke; {
					woke = polls(int(fd), testenv.Patience())
				}
			})
			return errors.Join(err, expect(s, []byte{1}), endsWith(s, syscall.ECONNRESET))
		})
	}
	together(t, append(calls, func() error {
		for start := time.Now(); time.Since(start) < hopelessAfter+4*lookEvery; {
			wakes(lookEvery)
		}
		return nil
	})...)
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
	require.ErrorIs(t, s.RawControl(func(uintptr) {}), errUnreadInLink)
	require.NoError(t, errors.Join(expect(s, []byte{1}), r.exchange(), s.RawControl(func(uintptr) {})))
}
