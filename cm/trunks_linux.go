package cm

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// trunkKey is whom a trunk leads to: a listening socket for direct dials, or else a process.
type trunkKey struct {
	destination
	inode uint32

	process process
}

// trunk is the dialer's end of one.
type trunk struct {
	*shm.Dialer
	key trunkKey

	binding []byte // names it, if it was made through a directory

	// For direct dials.
	source      netip.Addr
	sharedPort  bool
	needsVisits atomic.Bool

	ready     chan struct{} // closed once the fields above, or err, are set
	err       error
	abandoned bool // err is about the call that made it, and not about the listener
}

// trunks are those that this process has dialed.
var trunks = struct {
	sync.Mutex
	to map[trunkKey]*trunk
}{to: map[trunkKey]*trunk{}}

// trunkTo returns the trunk of key, which connect makes unless another call has begun to.
// If that call runs out of time or is cancelled, this one goes on in its place.
func trunkTo(ctx context.Context, key trunkKey, connect func(*trunk) error) (*trunk, error) {
	for {
		trunks.Lock()
		t := trunks.to[key]
		first := t == nil
		if first {
			t = &trunk{key: key, ready: make(chan struct{})}
			trunks.to[key] = t
		}
		trunks.Unlock()
		if first {
			return t, t.connect(ctx, connect)
		}
		select {
		case <-t.ready:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if t.err != nil && !t.abandoned || t.err == nil && !t.Retired() {
			return t, t.err
		}
		t.forget()
	}
}

func (t *trunk) connect(ctx context.Context, connect func(*trunk) error) error {
	defer close(t.ready)
	t.err = connect(t)
	if t.err != nil {
		t.abandoned = ctx.Err() != nil
		t.forget()
		return t.err
	}
	t.OnEnd(t.forget)
	return nil
}

func (t *trunk) forget() {
	trunks.Lock()
	defer trunks.Unlock()
	if trunks.to[t.key] == t {
		delete(trunks.to, t.key)
		recentTrunks.forget(t.key.destination)
	}
}

// request opens a link with a Hello that fill completes. It also returns the source port
// that the listener has chosen.
func (t *trunk) request(ctx context.Context, patience time.Duration, cfg *config.Config, fill func(*sdp.Hello)) (m meeting, port uint16, err error) {
	l, err := t.Open()
	if err != nil {
		return m, 0, err
	}
	m.link, m.ours = l, sdp.NewHello(l, cfg)
	fill(&m.ours)
	var buf [sdp.HelloLen]byte
	ack, port, err := l.Request(ctx, m.ours.AppendRequest(buf[:0]), patience)
	if err != nil {
		return m, 0, err
	}
	if m.theirs, err = sdp.ParseHelloAck(ack); err != nil {
		l.Close(link.Abandon)
	}
	return m, port, err
}

// A trunk keeps two descriptors at each end, which a later connection may need. So those
// that the program has not asked for are charged to a budget: one for this many
// descriptors of the process's limit, and no more than maxChargedTrunks.
const (
	descriptorsPerTrunk = 32
	maxChargedTrunks    = 4096
)

var chargedTrunks atomic.Int64

var errFewDescriptors = &config.Unavailable{
	Cause:  "the process has few file descriptors left",
	Remedy: "raise the limit with ulimit -n",
	Err:    unix.EMFILE,
}

// chargeTrunk makes room for a trunk, until refundTrunk.
func chargeTrunk() error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // if it is not known, there is room for one
	if chargedTrunks.Add(1) > int64(min(max(limit.Cur/descriptorsPerTrunk, 1), maxChargedTrunks)) {
		refundTrunk()
		return errFewDescriptors
	}
	return nil
}

func refundTrunk() { chargedTrunks.Add(-1) }
