package stream

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/move"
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
		if at, err := host.TCPOffsets(s.socket, true); err != nil || !at.Ended {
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
			read = s.socket.receive
		}
		_, err := read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	}, "local", "remote")
}

func TestShutdownInsideControlBeforeTheMove(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		s, peer := r.ends[0], r.ends[1]
		eventually(t, "a link", func() bool { return state(s).Link == move.Live })
		require.NoError(t, s.RawControl(func(fd uintptr) { require.NoError(t, unix.Shutdown(int(fd), unix.SHUT_WR)) }))
		together(t, func() error { return expectEOF(peer) })
		_, err := s.Write([]byte{1})
		require.ErrorIs(t, err, syscall.EPIPE)
		together(t, func() error { return send(peer, noise(1, 5000), 1, 1000) }, func() error { return expect(s, noise(1, 5000)) })
	}, "local", "remote")
}

// holdOnLink reports whether s is in a run both ways, which no timer will then end.
func holdOnLink(s *Stream) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine.Out.Phase != move.OnLink {
		return false
	}
	s.policy.beat.Stop()
	s.leg.SetPatience(time.Hour)
	s.exposure.exposed = true // or the first use of the descriptor would shorten that
	s.review()
	return s.machine.Out.Phase == move.OnLink && s.machine.In.Phase == move.InRun && s.machine.In.Recall == move.NotAsked
}

// putOnLink writes b so that it lies unread on the link.
func putOnLink(t *testing.T, r *rig, b []byte) {
	r.until(t, func() bool { return holdOnLink(r.ends[0]) && holdOnLink(r.ends[1]) })
	s := r.ends[0]
	before := s.Status().Paths[config.TCP].Sent
	_, err := s.Write(b)
	require.NoError(t, err)
	require.Equal(t, before, s.Status().Paths[config.TCP].Sent)
}

func TestUnreadBytesGoBackToTheAnchor(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		for name, back := range map[string]func(*Stream){
			"File":  func(s *Stream) { require.NoError(t, s.Detach()) },
			"lying": func(s *Stream) { s.leg.SetPatience(time.Millisecond) },
			"after a run that has ended": func(s *Stream) {
				eventually(t, "Down", func() bool { return state(s).In.Phase == move.RunOver })
				require.NoError(t, s.Detach())
			},
		} {
			r, b := newRig(t, kind, nil), noise(1, 10_000)
			putOnLink(t, r, b)
			s := r.ends[1]
			require.NoError(t, expect(s, b[:1234]), name)
			if name == "after a run that has ended" {
				cause(r.ends[0], move.Leave)
			}
			back(s)
			eventually(t, name, func() bool { return state(s).In.Plain() })
			require.NoError(t, s.anchor.SetReadDeadline(time.Time{}))
			together(t, func() error { return expect(s.anchor, b[1234:]) })
		}
	}, "local", "remote")
}

func TestFileThatFailsLeavesTheStreamWhole(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r, b := newRig(t, kind, nil), noise(1, 3000)
		putOnLink(t, r, b[:1000])
		cause(r.ends[0], move.Leave)
		r.ends[0].SetDown(true)
		_, err := r.ends[0].Write(b[1000:])
		require.NoError(t, err)
		require.ErrorIs(t, r.ends[1].Detach(), errUnreadInLink)
		together(t, func() error { return expect(r.ends[1], b) })
		require.NoError(t, r.ends[1].Detach())
	}, "local", "remote")
}

func TestLaterBytesTakeUnreadOnesAlongToTheAnchor(t *testing.T) {
	silence := func(s *Stream) { s.onSilence(); s.policy.beat.Stop() }
	for name, c := range map[string]struct {
		kind string
		size int
		end  func(*Stream)
	}{
		"the link is full":           {"local", 500_000, func(*Stream) {}},
		"the anchor was silent":      {"local", 2000, silence},
		"a remote link is full":      {"remote", 100_000, func(*Stream) {}},
		"a remote anchor was silent": {"remote", 2000, silence},
	} {
		t.Run(name, func(t *testing.T) {
			r, b := newRig(t, c.kind, nil), noise(1, c.size)
			putOnLink(t, r, b[:1000])
			s := r.ends[1]
			require.NoError(t, expect(s, b[:10]))
			c.end(r.ends[0])
			together(t, func() error { return send(r.ends[0], b[1000:], 1, 1000) })
			require.NotZero(t, r.ends[0].Status().Paths[config.TCP].Sent)
			require.NoError(t, s.Detach())
			require.NoError(t, s.anchor.SetReadDeadline(time.Time{}))
			together(t, func() error { return expect(s.anchor, b[10:]) })
		})
	}
}

func TestBytesThatGoAlongCostNoSlack(t *testing.T) {
	r, b := newRig(t, "local", nil), noise(1, 50_000)
	w := r.ends[0]
	// A small buffer that the kernel may tune, as on a network with the usual MTU.
	if err := host.Control(w.socket, func(fd int) error {
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 40_000), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, unix.SOCK_SNDBUF_LOCK))
	}); err != nil {
		t.Skip("this kernel cannot start its tuning again:", err)
	}
	putOnLink(t, r, b)
	require.NoError(t, host.Control(w.socket, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0) }))
	before := w.socket.sendBuffer()
	w.mu.Lock()
	w.giveWay()
	w.mu.Unlock()
	require.GreaterOrEqual(t, w.socket.sendBuffer(), before+len(b))
	together(t, func() error { return expect(r.ends[1], b) })
}

func TestRemoteBacklogIsNeverTooSmall(t *testing.T) {
	r, b := newRig(t, "remote", nil), noise(1, 5000)
	for range 20 {
		putOnLink(t, r, b)
		require.GreaterOrEqual(t, r.ends[0].leg.Backlog(), len(b))
		require.Less(t, r.ends[0].leg.Backlog(), 24<<10, "the link's size")
		require.NoError(t, expect(r.ends[1], b))
	}
	r.until(t, func() bool { return r.ends[0].leg.Backlog() == 0 })
}

func TestPeekSeesAcrossRuns(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r, b := newRig(t, kind, nil), noise(1, 100_000)
		putOnLink(t, r, b[:100])
		s, got := r.ends[1], make([]byte, len(b))
		together(t, func() error {
			return s.RawRead(func(fd uintptr) bool {
				if n, _, _ := unix.Recvfrom(int(fd), got, unix.MSG_PEEK); n < len(b) {
					return false
				}
				n, _ := unix.Read(int(fd), got[:200])
				return n == 200
			})
		}, func() error {
			cause(r.ends[0], move.Leave)
			_, err := r.ends[0].Write(b[100:])
			return err
		})
		require.True(t, bytes.Equal(b, got))
		together(t, func() error { return expect(s, b[200:]) })
	}, "local", "remote")
}

func TestPeekSeesTheAnchorWhileAnInvitationIsRecalled(t *testing.T) {
	r, b := newRig(t, "local", nil), noise(1, 100)
	putOnLink(t, r, b)
	s, got := r.ends[1], make([]byte, 2*len(b))
	cause(s, move.Recall)
	eventually(t, "the bytes have gone back", func() bool { return state(s).In.Plain() })
	r.ends[0].mu.Lock() // so that no answer comes
	defer r.ends[0].mu.Unlock()
	s.mu.Lock()
	s.invite()
	s.feed(move.Recall, 0)
	s.mu.Unlock()
	require.True(t, state(s).In.Recalling())
	require.Equal(t, b, got[:s.peekAcrossRuns(got)])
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
	raw, _ := ends[0].SyscallConn()
	anchor := &expiring{Anchor: ends[0]}
	s := New(anchor, Config{Settings: &config.Config{Log: config.Silent}, Socket: raw, Pairing: memPairing{}, Dialed: true})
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

func TestCloseEndsARawWriteThatFollowsARun(t *testing.T) {
	eachKind(t, func(t *testing.T, kind string) {
		r := newRig(t, kind, nil)
		putOnLink(t, r, []byte{1})
		s, called := r.ends[0], make(chan struct{})
		call := sync.OnceFunc(func() { close(called) })
		together(t, func() error {
			err := s.RawWrite(func(uintptr) bool { call(); return false })
			if errors.Is(err, net.ErrClosed) {
				return nil
			}
			return fmt.Errorf("want net.ErrClosed, got %s", fmt.Sprint(err))
		}, func() error { <-called; return s.Close() })
		together(t, func() error { return errors.Join(expect(r.ends[1], []byte{1}), expectEOF(r.ends[1])) })
	}, "local", "remote")
}

func TestLinkThatEndsUnderAWriteOnTheAnchorIsReplaced(t *testing.T) {
	r := newRig(t, "remote", nil)
	putOnLink(t, r, []byte{1})
	s := r.ends[0]
	cause(s, move.Leave)
	cause(r.ends[1], move.Leave)
	eventually(t, "the end of both runs", func() bool { return state(s).Out.Phase == move.Left && state(s).In.Plain() })
	cause(s, move.Pass)
	r.link(0).Break()
	eventually(t, "room for a new link", func() bool { return state(s).MayAttach() })
}
