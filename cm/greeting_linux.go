package cm

import (
	"crypto/sha256"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/stream"
)

// Where the kernel cannot say who is at the other end of a link, the acceptor puts a
// greeting in front of its first bytes on the anchor: a secret, and a hash by which
// the dialer knows it. Each end of a link then shows that it knows the secret.
//
// The greeting is only ever at offset 0, so nothing that is said on an unproven link
// can make us add bytes to the stream or take any out. It travels with the program's
// first Write. It goes alone only if the dialer asks, since bytes that lie unread turn
// an exit into a reset.
const (
	secretLen   = 16
	greetingLen = 2 * secretLen

	// claimLife is how long after Accept a greeting may go. What says that one may, or may
	// not, is kept for longer.
	claimLife = 30 * time.Minute
)

// greetingOf returns the greeting that carries secret, for a dialer whose claim has token.
func greetingOf(secret, token []byte) []byte {
	sum := sha256.Sum256(slices.Concat([]byte("sdpnet greeting 3"), secret, token))
	return slices.Concat(secret, sum[:secretLen])
}

// greeting is what the two ends' wrappers of an anchor have in common.
type greeting struct {
	stream.Anchor
	socket syscall.RawConn
	token  []byte

	// missed is told why no greeting went, or nil if the program has seen to that.
	missed func(why error)

	// dropClaim, unless it is nil, clears away a claim that no longer matters.
	dropClaim func()

	pending atomic.Bool // it may yet go; cleared under mu
	exposed atomic.Bool // the program has had the descriptor

	mu     sync.Mutex // never held while waiting
	secret []byte     // set if it went
}

func (g *greeting) init(a anchor, token []byte, missed func(error)) {
	g.Anchor, g.socket, g.token, g.missed = a.conn, a.socket, token, missed
	g.pending.Store(true)
}

func (g *greeting) knownSecret() []byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.secret
}

// giveUp records that no greeting goes. The caller holds mu.
func (g *greeting) giveUp(why error) {
	if g.pending.Swap(false) {
		g.missed(why)
	}
}
