package stream

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/move"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/sdp"
)

// A rig is both ends of a stream on a loopback connection, whose links are real shared
// memory or a model of RDMA.
type rig struct {
	ends [2]*Stream

	settings config.Config
	config   func(n int) memlink.Config // of link n, from 0
	pairing  atomic.Bool
	trunk    *trunk // unless the links are remote

	mu    sync.Mutex
	links []*memlink.Pair
}

// kinds are the sorts of link, by name.
var kinds = map[string]struct {
	link     memlink.Config
	zeroCopy config.ZeroCopy
}{
	"local":  {},
	"remote": {link: memlink.Config{Buffers: 24, RecvSize: 1 << 10, Remote: true}},
	"read":   {memlink.Config{Buffers: 24, RecvSize: 1 << 10, Remote: true, Direct: &link.Abilities{Read: true, Revoke: true, MaxRegion: 8 << 10}}, config.ZeroCopyRead},
	"write":  {memlink.Config{Buffers: 24, RecvSize: 1 << 10, Remote: true, Direct: &link.Abilities{Read: true, Revoke: true, MaxRegion: 8 << 10}}, config.ZeroCopyWrite},
}

// newRig lets change alter the rig before its streams start.
func newRig(t *testing.T, kind string, change func(*rig)) *rig {
	t.Helper()
	k := kinds[kind]
	r := &rig{
		settings: config.Config{Log: config.Silent, Moves: config.MoveAtOnce, ZeroCopy: k.zeroCopy, ZeroCopyThreshold: 2 << 10},
		config:   func(int) memlink.Config { return k.link },
	}
	if !k.link.Remote {
		r.trunk = newTrunk(t, &r.settings)
	}
	if change != nil {
		change(r)
	}
	for i, c := range connect(t) {
		raw, _ := c.SyscallConn()
		r.ends[i] = New(c, Config{Settings: &r.settings, Socket: raw, Pairing: memPairing{r, k.link.Remote}, Dialed: i == 0})
	}
	memPairing{r: r}.Traffic(0)
	t.Cleanup(func() {
		_, _ = r.ends[0].Close(), r.ends[1].Close()
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, p := range r.links {
			require.NoError(t, p.Faults())
		}
	})
	return r
}

func connect(t *testing.T) [2]*net.TCPConn {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	dialed, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	accepted, err := l.Accept()
	require.NoError(t, err)
	return [2]*net.TCPConn{dialed.(*net.TCPConn), accepted.(*net.TCPConn)}
}

// link returns link n, or nil if there has been none.
func (r *rig) link(n int) *memlink.Pair {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n >= len(r.links) {
		return nil
	}
	return r.links[n]
}

// memPairing gives both ends a link when the dialer has traffic and neither has one.
type memPairing struct {
	r      *rig
	remote bool
}

func (w memPairing) Transport() config.Transport {
	if w.remote {
		return config.RDMA
	}
	return config.SHM
}

func (memPairing) Begin(*Stream)  {}
func (memPairing) LinkEnded(bool) {}
func (memPairing) Settle() error  { return nil }
func (memPairing) Stop()          {}
func (memPairing) Why() error     { return nil }

func (w memPairing) Traffic(int) {
	if w.r != nil && w.r.settings.Moves != config.MoveWhenLively && !w.r.pairing.Swap(true) {
		go w.r.pair()
	}
}

func (r *rig) pair() {
	defer r.pairing.Store(false)
	for _, s := range r.ends {
		s.mu.Lock()
		s.review()
		free := s.machine.MayAttach() && !s.exposure.pinned
		s.mu.Unlock()
		if !free {
			return
		}
	}
	for i, leg := range r.newLegs() {
		_ = r.ends[i].Attach(Meeting{Leg: leg})
	}
}

func (r *rig) newLegs() []*sdp.Leg {
	if r.trunk != nil {
		return r.trunk.newLegs()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p := memlink.New(r.config(len(r.links)))
	r.links = append(r.links, p)
	hellos := [2]sdp.Hello{sdp.NewHello(p.End(0), &r.settings), sdp.NewHello(p.End(1), &r.settings)}
	return []*sdp.Leg{sdp.OpenLeg(p.End(0), hellos[0], hellos[1], &r.settings), sdp.OpenLeg(p.End(1), hellos[1], hellos[0], &r.settings)}
}

// state returns a copy of s's machine.
func state(s *Stream) move.Machine {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.machine
}

// cause feeds s an event, as a policy would.
func cause(s *Stream, kind move.Kind) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.feed(kind, 0)
	s.review()
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	require.Eventually(t, holds, testenv.Patience(), time.Millisecond, what)
}

// noise returns n bytes that depend only on seed.
func noise(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// send writes b in pieces of random sizes up to most.
func send(w io.Writer, b []byte, seed uint64, most int) error {
	for rng := rand.New(rand.NewPCG(seed, 1)); len(b) > 0; {
		n := min(1+rng.IntN(most>>rng.IntN(8)+1), len(b))
		if _, err := w.Write(b[:n]); err != nil {
			return err
		}
		b = b[n:]
	}
	return nil
}

func expect(r io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, len(want), err)
	}
	for i := range got {
		if got[i] != want[i] {
			return fmt.Errorf("byte %d of %d is wrong", i, len(want))
		}
	}
	return nil
}

func expectEOF(r io.Reader) error {
	if n, err := r.Read(make([]byte, 64)); !errors.Is(err, io.EOF) {
		return fmt.Errorf("want EOF, got %d bytes and %s", n, fmt.Sprint(err))
	}
	return nil
}

// together runs the functions at once, and fails the test if one fails or hangs.
func together(t *testing.T, fs ...func() error) {
	t.Helper()
	errs := make(chan error, len(fs))
	for _, f := range fs {
		go func() { errs <- f() }()
	}
	for range fs {
		select {
		case err := <-errs:
			require.NoError(t, err)
		case <-time.After(testenv.Patience()):
			_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
			require.Fail(t, "a call hangs")
		}
	}
}

// exchange passes one byte each way.
func (r *rig) exchange() error {
	for i, s := range r.ends {
		if _, err := s.Write([]byte{7}); err != nil {
			return err
		}
		if err := expect(r.ends[1-i], []byte{7}); err != nil {
			return err
		}
	}
	return nil
}

// until exchanges bytes until done.
func (r *rig) until(t *testing.T, done func() bool) {
	t.Helper()
	together(t, func() error {
		for start := time.Now(); !done(); time.Sleep(min(time.Since(start)/16, time.Millisecond)) {
			if err := r.exchange(); err != nil || time.Since(start) > testenv.Patience() {
				return err
			}
		}
		return nil
	})
}

func (r *rig) isUp() bool {
	return state(r.ends[0]).Out.Phase == move.OnLink && state(r.ends[1]).Out.Phase == move.OnLink
}

func (r *rig) moveUp(t *testing.T) {
	t.Helper()
	r.until(t, r.isUp)
}

func eachKind(t *testing.T, f func(t *testing.T, kind string), names ...string) {
	for _, kind := range names {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			f(t, kind)
		})
	}
}
