package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/sdp"
)

// A rig is both ends of a stream on a loopback connection, whose links are in memory.
type rig struct {
	ends [2]*Stream

	settings config.Config
	config   func(n int) memlink.Config // of link n, from 0
	binding  [2][]byte
	pass     chan Meeting
	held     chan struct{} // if it is set, the acceptor makes no link until it is closed
	meetings [2]Meeting    // what each end's meetings have besides their link

	mu    sync.Mutex
	links []*memlink.Pair
}

// kinds are the sorts of link, by name.
var kinds = map[string]struct {
	link     memlink.Config
	zeroCopy config.ZeroCopy
}{
	"local":  {link: memlink.Config{RecvSize: 1 << 10, RingBytes: 4 << 10}},
	"remote": {link: memlink.Config{RecvSize: 1 << 10, Remote: true}},
	"read":   {memlink.Config{RecvSize: 1 << 10, Remote: true, Direct: &link.Abilities{Read: true, Revoke: true, MaxRegion: 8 << 10}}, config.ZeroCopyRead},
	"write":  {memlink.Config{RecvSize: 1 << 10, Remote: true, Direct: &link.Abilities{Read: true, Revoke: true, MaxRegion: 8 << 10}}, config.ZeroCopyWrite},
}

// newRig lets change alter the rig before its streams start.
func newRig(t *testing.T, kind string, change func(*rig)) *rig {
	t.Helper()
	k := kinds[kind]
	r := &rig{
		settings: config.Config{Log: config.Silent, Moves: config.MoveAtOnce, ZeroCopy: k.zeroCopy, ZeroCopyThreshold: 2 << 10},
		config:   func(int) memlink.Config { return k.link },
		pass:     make(chan Meeting),
	}
	if change != nil {
		change(r)
	}
	for i, c := range connect(t) {
		r.ends[i] = New(c, Config{Settings: &r.settings, Way: memWay{r, i, k.link.Remote}, Dialed: i == 0, Greeted: k.link.Remote})
	}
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

type memWay struct {
	r      *rig
	end    int
	remote bool
}

func (w memWay) Transport() config.Transport {
	if w.remote {
		return config.RDMA
	}
	return config.SHM
}

func (w memWay) Meet(ctx context.Context) (Meeting, error) {
	r := w.r
	if w.end == 1 {
		if r.held != nil {
			<-r.held
		}
		select {
		case m := <-r.pass:
			return m, nil
		case <-ctx.Done():
			return Meeting{}, ErrNobodyCame
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p := memlink.New(r.config(len(r.links)))
	ours, theirs := p.End(0), p.End(1)
	hello, ack := sdp.NewHello(ours, &r.settings), sdp.NewHello(theirs, &r.settings)
	m := r.meetings
	m[0].Link, m[0].Ours, m[0].Theirs, m[0].Binding = ours, hello, ack, r.binding[0]
	m[1].Link, m[1].Ours, m[1].Theirs, m[1].Binding = theirs, ack, hello, r.binding[1]
	select {
	case r.pass <- m[1]:
		r.links = append(r.links, p)
		return m[0], nil
	default:
		return Meeting{}, ErrNotYet
	}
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
	return r.ends[0].Status().Sending != config.TCP && r.ends[1].Status().Sending != config.TCP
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
