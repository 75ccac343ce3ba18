package cm

import (
	"context"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// A trunk that has no link is retired after idleTrunk, whatever its dialer does, or after
// orphanedTrunk once the listener has closed.
const (
	idleTrunk     = 2 * reusedLinger
	orphanedTrunk = 100 * time.Millisecond
)

// guests are the trunks that other processes have made to one listener. The zero value is
// for direct connections.
type guests struct {
	// anchored says that their links do not pass Accept, and may be made after close.
	anchored bool

	mu     sync.Mutex // also guards the fields of each
	all    map[*guest]struct{}
	closed bool
}

// A guest counts the links of one trunk. It is charged to the budget unless it has a direct
// connection, or is there for those of our own user.
type guest struct {
	shm.Acceptor
	of      *guests
	conn    *host.UnixConn
	user    uint32
	trusted bool

	trunk   *shm.Listener // nil during the handshake
	links   int
	opened  bool // it has had a link
	charged bool
	idle    *time.Timer
}

// admit owns c, and refuses its dialer if the budget has no room. Otherwise welcome must follow.
func (gs *guests) admit(c *host.UnixConn) (*guest, error) {
	cred, err := c.Peer()
	if err != nil {
		c.Close()
		return nil, err
	}
	g := &guest{of: gs, conn: c, user: cred.Uid, trusted: !gs.anchored && host.IsOwnerOrRoot(cred.Uid)}
	if !g.trusted {
		if err := chargeTrunk(); err != nil {
			shm.Refuse(c, config.RefusedMemory)
			return nil, err
		}
		g.charged = true
	}
	return g, nil
}

// welcome runs the trunk's handshake. judge decides on its user and addresses.
func (g *guest) welcome(ctx context.Context, sharedPort bool, judge func(uint32, shm.Route) (shm.Acceptor, config.Refusal)) error {
	gs := g.of
	trunk, err := shm.Welcome(ctx, g.conn, g.user, sharedPort, func(r shm.Route) (_ shm.Acceptor, refusal config.Refusal) {
		g.Acceptor, refusal = judge(g.user, r)
		return g, refusal
	})
	if err != nil {
		g.end()
		return err
	}
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if gs.all == nil {
		gs.all = map[*guest]struct{}{}
	}
	g.trunk, gs.all[g] = trunk, struct{}{}
	if gs.closed && g.opened {
		g.review(orphanedTrunk)
	} else {
		g.review(idleTrunk) // its first link may be on its way
	}
	trunk.OnEnd(g.end)
	return nil
}

// close leaves each trunk until its last link has closed.
func (gs *guests) close() {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	gs.closed = true
	for g := range gs.all {
		g.review(orphanedTrunk)
	}
}

// Open counts the link.
func (g *guest) Open(l *shm.Link, hello []byte) config.Refusal {
	refusal := g.Acceptor.Open(l, hello)
	if refusal == 0 {
		g.count(1)
	}
	return refusal
}

// Closed counts it no more.
func (g *guest) Closed(port uint16) {
	g.Acceptor.Closed(port)
	g.count(-1)
}

func (g *guest) count(n int) {
	g.of.mu.Lock()
	defer g.of.mu.Unlock()
	g.links, g.opened = g.links+n, true
	if g.of.closed {
		g.review(orphanedTrunk)
	} else {
		g.review(idleTrunk)
	}
}

// review brings the charge and the timer up to date. The caller holds mu.
func (g *guest) review(idleFor time.Duration) {
	gs := g.of
	if _, live := gs.all[g]; !live {
		return
	}
	due := !g.trusted && (gs.anchored || g.links <= 0)
	if due && !g.charged {
		g.charged = chargeTrunk() == nil
	} else if !due && g.charged {
		g.charged = false
		refundTrunk()
	}
	switch {
	case due != g.charged, gs.closed && !gs.anchored:
		g.trunk.Retire()
	case g.links > 0:
	case g.idle == nil:
		g.idle = time.AfterFunc(idleFor, g.retireIfIdle)
	default:
		g.idle.Reset(idleFor)
	}
}

func (g *guest) retireIfIdle() {
	g.of.mu.Lock()
	defer g.of.mu.Unlock()
	if g.links <= 0 {
		g.trunk.Retire()
	}
}

func (g *guest) end() {
	g.of.mu.Lock()
	defer g.of.mu.Unlock()
	delete(g.of.all, g)
	if g.idle != nil {
		g.idle.Stop()
	}
	if g.charged {
		refundTrunk()
	}
}
