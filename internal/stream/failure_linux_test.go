package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

// exit does to a stream what the kernel does when its process ends.
func exit(s *Stream) {
	s.mu.Lock()
	s.machine.Life = move.Closed
	s.mu.Unlock()
	_ = s.letGo()
}

// writeUnconfirmed starts a Write of b at the dialer whose bytes arrive, though it is not told so.
func writeUnconfirmed(t *testing.T, r *rig, b []byte) <-chan error {
	putOnLink(t, r, []byte{0})
	require.NoError(t, expect(r.ends[1], []byte{0}))
	r.link(0).LoseAcks(0)
	done := make(chan error, 1)
	go func() {
		_, err := r.ends[0].Write(b)
		done <- err
	}()
	eventually(t, "the bytes", func() bool { return r.ends[1].Unread() > 0 })
	return done
}

func TestRequestWhoseAcknowledgementIsLost(t *testing.T) {
	request, reply := noise(1, 500), noise(2, 1<<20)
	r := newRig(t, "remote", nil)
	a, b := r.ends[0], r.ends[1]
	written := writeUnconfirmed(t, r, request)
	require.NoError(t, expect(b, request))
	r.link(0).Break()
	together(t,
		func() error { return errors.Join(<-written, a.CloseWrite(), expect(a, reply), expectEOF(a)) },
		func() error { return errors.Join(send(b, reply, 1, 1<<20), b.Close()) })
}

func TestEndWhoseAcknowledgementIsLost(t *testing.T) {
	for _, handOn := range []bool{false, true} {
		request, reply := noise(1, 500), noise(2, 1<<20)
		r := newRig(t, "remote", nil)
		a, b := r.ends[0], r.ends[1]
		putOnLink(t, r, request)
		r.link(0).LoseAcks(0)
		require.NoError(t, a.CloseWrite())
		require.NoError(t, expect(b, request))
		r.link(0).Break()
		var last io.ReadWriteCloser = b
		if handOn {
			together(t, b.Detach)
			last = b.anchor
			require.NoError(t, b.anchor.SetDeadline(time.Time{}))
		}
		together(t,
			func() error { return errors.Join(expect(a, reply), expectEOF(a)) },
			func() error { return errors.Join(expectEOF(last), send(last, reply, 1, 1<<20), last.Close()) })
	}
}

func TestFileNeverGivesAHeader(t *testing.T) {
	r, b := newRig(t, "remote", nil), noise(1, 500)
	written := writeUnconfirmed(t, r, b)
	s := r.ends[1]
	require.NoError(t, expect(s, b))
	r.link(0).Break()
	together(t, func() error { return <-written })
	eventually(t, "File", func() bool { return s.Detach() == nil })
	require.NoError(t, r.ends[0].Close())
	require.NoError(t, s.anchor.SetDeadline(time.Time{}))
	together(t, func() error { return expectEOF(s.anchor) })
}

func TestByteThatStartsLikeAHeaderIsTheProgramsOwn(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote", nil)
	putOnLink(t, r, []byte{1})
	r.link(0).Break()
	_, err := r.ends[0].Write([]byte{markerStart})
	require.NoError(t, err)
	together(t, func() error { return expect(r.ends[1], []byte{1, markerStart}) })
}

// owing returns a rig whose link has failed with more unconfirmed than the anchor takes,
// and the count of the Write that timed out on that.
func owing(t *testing.T, b []byte) (*rig, int) {
	r := newRig(t, "remote", func(r *rig) {
		r.config = func(int) memlink.Config { return memlink.Config{Buffers: 24, RecvSize: 64 << 10, Remote: true} }
	})
	s := r.ends[0]
	require.NoError(t, s.anchor.(*net.TCPConn).SetWriteBuffer(4096))
	putOnLink(t, r, []byte{0})
	require.NoError(t, expect(r.ends[1], []byte{0}))
	r.settings.Moves = config.MoveWhenLively // no other link
	r.link(0).LoseAcks(0)
	counted := make(chan int)
	go func() {
		n, _ := s.Write(b)
		counted <- n
	}()
	eventually(t, "a full link", func() bool { return r.ends[1].Unread() > 400_000 })
	r.link(0).Break()
	eventually(t, "a debt", func() bool { return state(s).Out.Phase == move.Repeating })
	require.NoError(t, s.SetWriteDeadline(time.Now()))
	n := <-counted
	require.Equal(t, move.Counted, state(s).Out.Debt)
	return r, n
}

func TestCloseHandsTheKernelAllThatIsOwed(t *testing.T) {
	b := noise(1, 1<<20)
	r, n := owing(t, b)
	together(t, r.ends[0].Close)
	exit(r.ends[0])
	together(t, func() error { return errors.Join(expect(r.ends[1], b[:n]), expectEOF(r.ends[1])) })
}

func TestExitWithBytesOwedIsNoCleanEnd(t *testing.T) {
	r, _ := owing(t, noise(1, 1<<20))
	exit(r.ends[0])
	together(t, func() error { return endsWith(r.ends[1], syscall.ECONNRESET) })
}

func TestCloseEndsAWriteThatAFailedLinkHoldsUp(t *testing.T) {
	r, b := newRig(t, "remote", nil), noise(1, 32<<20)
	s := r.ends[0]
	written := writeUnconfirmed(t, r, b)
	r.link(0).Break()
	together(t, s.Close, func() error {
		if err := <-written; !errors.Is(err, net.ErrClosed) {
			return errors.Join(err, errors.New("want net.ErrClosed"))
		}
		return nil
	})
	together(t, func() error {
		if _, err := s.Write(b); !errors.Is(err, net.ErrClosed) {
			return errors.Join(err, errors.New("want net.ErrClosed"))
		}
		return nil
	})
	got, err := io.ReadAll(struct{ io.Reader }{r.ends[1]})
	require.NoError(t, err)
	require.Equal(t, b[:len(got)], got)
}

func TestCallsThatMeetWhatCloseSendsGetErrClosed(t *testing.T) {
	r := newRig(t, "local", nil)
	putOnLink(t, r, noise(1, 100))
	s := r.ends[1]
	require.NoError(t, s.Close()) // with bytes unread, so it resets
	require.ErrorIs(t, s.gaveToAnchor(0, syscall.EPIPE), net.ErrClosed)
	require.ErrorIs(t, s.gaveToAnchor(0, syscall.ECONNRESET), net.ErrClosed)
	require.ErrorIs(t, s.tookPlainly(0, syscall.ECONNRESET), net.ErrClosed)
}

func TestDeadlineWithASendOutstandingCountsItsBytes(t *testing.T) {
	r, b := newRig(t, "remote", nil), noise(1, 500)
	s := r.ends[0]
	written := writeUnconfirmed(t, r, b)
	require.NoError(t, s.SetWriteDeadline(time.Now()))
	together(t, func() error { return <-written })
	_, err := s.Write(b)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	exit(s)
	together(t, func() error { return errors.Join(expect(r.ends[1], b), expectEOF(r.ends[1])) })
}

func TestExitAfterWritesGivesEveryByte(t *testing.T) {
	for _, cut := range []bool{false, true} {
		r, b := newRig(t, "remote", nil), noise(1, 5000)
		putOnLink(t, r, b)
		if cut {
			r.link(0).Break()
		}
		exit(r.ends[0])
		together(t, func() error { return errors.Join(expect(r.ends[1], b), expectEOF(r.ends[1])) })
	}
}

func TestExitWithRemoteBytesUnreadResets(t *testing.T) {
	r := newRig(t, "remote", nil)
	a, b := r.ends[0], r.ends[1]
	putOnLink(t, r, noise(1, 5000))
	require.NoError(t, a.CloseWrite())
	b.leg.SetPatience(time.Millisecond)
	eventually(t, "the mark", func() bool { return state(b).ResetsOnExit() })
	require.NoError(t, b.anchor.Close())
	together(t, func() error { return endsWith(a, syscall.ECONNRESET) })
}
