package shm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func memfd(t *testing.T, size, seals int) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	require.NoError(t, err)
	return fd
}

func badSegments(t *testing.T) map[string]int {
	file, err := os.Create(filepath.Join(t.TempDir(), "segment"))
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	require.NoError(t, file.Truncate(int64(wholeSegment)))
	a, b := socketPair(t)
	t.Cleanup(func() {
		unix.Close(a)
		unix.Close(b)
	})
	return map[string]int{
		"unsealed":   memfd(t, wholeSegment, 0),
		"shrinkable": memfd(t, wholeSegment, unix.F_SEAL_GROW),
		"short":      memfd(t, wholeSegment-pageSize, sizeSeals),
		"long":       memfd(t, 2*wholeSegment, sizeSeals),
		"file":       int(file.Fd()),
		"socket":     a,
	}
}

func TestBadFirstSegmentIsRefused(t *testing.T) {
	segments := badSegments(t)
	segments["none"] = -1
	segments["read-only"] = memfd(t, wholeSegment, sizeSeals|unix.F_SEAL_WRITE)
	for name, fd := range segments {
		a, b := socketPair(t)
		require.NoError(t, send(a, appendGreeting(nil, Route{}, 1), -1))
		require.NoError(t, send(a, []byte{tokenSegment}, fd))
		w := <-welcome(t.Context(), b, 7, acceptAll{})
		require.Error(t, w.err, name)
		unix.Close(a)
	}
	quota.mu.Lock()
	defer quota.mu.Unlock()
	require.Zero(t, quota.byUser[7])
}

func TestBadLaterSegmentEndsOnlyItsTrunk(t *testing.T) {
	bystander := newRig(t, 0)
	for name, fd := range badSegments(t) {
		r := newRig(t, 0)
		_, s := r.streams(t)
		r.dialer.theirs.announcement.Store(2)
		require.NoError(t, send(r.dialer.sock.fd, []byte{tokenSegment}, fd))
		_, err := s.Read(make([]byte, 1))
		require.ErrorIs(t, err, unix.EPROTO, name)
	}
	checkWorks(t, bystander)
}

func checkWorks(t testing.TB, r *rig) {
	c, s := r.streams(t)
	data := bytes.Repeat([]byte("intact"), 10_000)
	_, err := c.Write(data)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	got, err := io.ReadAll(s)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got))
}

func TestSegmentCannotBeResized(t *testing.T) {
	seg, fd, err := newSegment()
	require.NoError(t, err)
	defer seg.unmap()
	defer unix.Close(fd)
	require.NoError(t, checkSegment(fd))
	require.ErrorIs(t, unix.Ftruncate(fd, 0), unix.EPERM)
	require.ErrorIs(t, unix.Ftruncate(fd, int64(2*wholeSegment)), unix.EPERM)
}

func TestSilentPeerIsNotWaitedFor(t *testing.T) {
	a, b := socketPair(t)
	defer unix.Close(b)
	_, _, err := Connect(t.Context(), host.NewUnixConn(a), Route{}, time.Millisecond)
	require.ErrorIs(t, err, unix.ETIMEDOUT)

	a, b = socketPair(t)
	defer unix.Close(a)
	ctx, cancel := context.WithCancel(t.Context())
	done := welcome(ctx, b, 0, acceptAll{})
	cancel()
	require.ErrorIs(t, (<-done).err, context.Canceled)
}

func TestBadListenerIsRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		welcome string
		bell    int
		want    error
	}{
		"no bell":       {"sdpm\x03\x00\x00\x00", -1, unix.EPROTO},
		"file for bell": {"sdpm\x03\x00\x00\x00", memfd(t, 1, 0), unix.EPROTO},
		"version":       {"sdpm\x09\x00\x00\x00", -1, config.RefusedVersion},
		"refusal":       {"sdpm\x03\x04\x00\x00", -1, config.RefusedAddress},
		"not ours":      {"HTTP/1.1", -1, config.RefusedMalformed},
		"short":         {"sdp", -1, io.ErrUnexpectedEOF},
	} {
		a, b := socketPair(t)
		require.NoError(t, send(b, []byte(tc.welcome), tc.bell))
		require.NoError(t, unix.Shutdown(b, unix.SHUT_WR))
		_, _, err := Connect(t.Context(), host.NewUnixConn(a), Route{}, 0)
		require.ErrorIs(t, err, tc.want, name)
		unix.Close(b)
	}
}

func TestUserQuotaRefusesAndRecovers(t *testing.T) {
	const user = 8
	quota.mu.Lock()
	old := segmentsPerUser
	segmentsPerUser = 2
	quota.mu.Unlock()
	defer func() {
		quota.mu.Lock()
		defer quota.mu.Unlock()
		segmentsPerUser = old
	}()

	r := newRig(t, user)
	var links []*Link
	for range 2 * slotsPerSegment {
		c, s := r.connect(t)
		links = append(links, c.link, s.link)
	}
	_, err := r.dial(t.Context())
	require.ErrorIs(t, err, ErrRetired)

	a, b := socketPair(t)
	done := welcome(t.Context(), b, user, acceptAll{})
	_, _, err = Connect(t.Context(), host.NewUnixConn(a), Route{}, 0)
	require.ErrorIs(t, err, config.RefusedLimit)
	<-done
	checkWorks(t, newRig(t, user+1))

	r.letGo()
	for _, l := range links {
		l.Close(link.Graceful)
	}
	testenv.Eventually(t, func() error {
		quota.mu.Lock()
		defer quota.mu.Unlock()
		if quota.byUser[user] > 0 {
			return errors.New("the quota has not come back")
		}
		return nil
	})
	checkWorks(t, newRig(t, user))
}

func FuzzGreeting(f *testing.F) {
	f.Add(appendGreeting(nil, Route{}, 1))
	f.Add([]byte("sdpm\x03\x03"))
	f.Add(append(appendGreeting(nil, Route{}, 1), "srrrs"...))
	f.Add([]byte("GET / HTTP/1.1\r\nHost: example\r\n\r\n-------------"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		a, b := socketPair(t)
		defer unix.Close(a)
		require.NoError(t, send(a, stream[:min(len(stream), 4096)], -1))
		require.NoError(t, unix.Shutdown(a, unix.SHUT_WR))
		require.Error(t, (<-welcome(t.Context(), b, 0, acceptAll{})).err, "there was no segment")
	})
}

// FuzzLayout has a peer rewrite the shared words and cells of a connection while
// the victim uses it. The victim may see any bytes or error, but its calls must
// return and its trunk must be freed.
func FuzzLayout(f *testing.F) {
	rng := rand.New(rand.NewPCG(1, 2))
	for i := range 60 {
		script := make([]byte, 8*(1+i*i/8))
		for j := range script {
			script[j] = byte(rng.Uint32()) & []byte{0xff, 0x83, 0x07}[i%3]
		}
		f.Add(i%2 == 0, script)
	}
	f.Fuzz(func(t *testing.T, listenerIsVictim bool, script []byte) {
		r := newRig(t, 0)
		hostile, victim := r.connect(t)
		if !listenerIsVictim {
			hostile, victim = victim, hostile
		}
		// An engine on the hostile side keeps real traffic under the scribbles.
		h := hostile.link
		keep := h.trunk
		keep.hold()
		streams := [...]interface {
			io.ReadWriter
			Abort()
		}{hostile.stream(), victim.stream()}
		var calls sync.WaitGroup
		for _, s := range streams {
			calls.Go(func() { _, _ = io.Copy(io.Discard, s) })
			calls.Go(func() {
				buf := make([]byte, 40_000)
				for n := 1; ; n = n*7%len(buf) + 1 {
					if _, err := s.Write(buf[:n>>(n%10)]); err != nil {
						return
					}
				}
			})
		}

		seg := h.slot.block.seg
		targets := [][]byte{
			bytesOf(&seg.header.sides[0])[:cellSize+16], bytesOf(&seg.header.sides[1])[:cellSize+16],
			bytesOf(&seg.controls)[:3*controlSize], bytesOf(h.out), bytesOf(h.out), bytesOf(h.in), h.ownRing()[:4096],
		}
		for ; len(script) >= 8; script = script[8:] {
			target := targets[int(script[0])%len(targets)]
			at := int(binary.LittleEndian.Uint16(script[1:])) * 4 % len(target)
			copy(target[at:], script[4:8])
			switch script[3] % 8 {
			case 0:
				keep.signal(h.slot)
			case 1:
				keep.sock.ring()
			case 2:
				keep.bell.ring()
			case 3:
				punch(bytesOf(&seg.cells[0]))
			case 4:
				time.Sleep(time.Microsecond)
			}
		}

		done := make(chan struct{})
		go func() {
			defer close(done)
			streams[1].Abort()
			streams[0].Abort()
			calls.Wait()
		}()
		select {
		case <-done:
		case <-time.After(testenv.Patience()):
			t.Fatal("a call did not return")
		}
		r.listener.Retire()
		r.dialer.Retire()
		(*r.listener.lanes.Load())[0].entry.Close() // nothing more is accepted
		keep.dropHold()
		r.letGo()
		testenv.Eventually(t, func() error {
			for len(r.links) > 0 {
				(<-r.links).link.Close(link.Abandon)
			}
			if !r.dialer.isFreed() || !r.listener.isFreed() {
				return errors.New("the trunk is still mapped")
			}
			return nil
		})
	})
}
