package cm

import (
	"crypto/rand"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// greeter is the acceptor's anchor.
type greeter struct {
	greeting

	// takeClaim returns nil if the dialer still expects a greeting, and binds it to that.
	takeClaim func() error
	accepted  time.Time

	// busy reports whether the dialer may be about to ask.
	busy func() bool

	finHeld bool // under mu
}

var (
	errWithdrawn      = &config.Unavailable{Cause: "the client handed its socket on, or shut it down, before the server's first byte"}
	errUsedLate       = &config.Unavailable{Cause: "the server wrote nothing for the first half hour"}
	errWrittenRaw     = &config.Unavailable{Cause: "the server wrote its first bytes through the socket's descriptor"}
	errEndedUngreeted = &config.Unavailable{
		Cause:  "the server half-closed before it had written a byte or the connection was in use",
		Remedy: "half-close later",
	}
)

// offerGreeting puts a greeter round the acceptor's connection.
func (p *pairing) offerGreeting(token []byte, takeClaim func() error) *greeter {
	var seen int64
	g := &greeter{takeClaim: takeClaim, accepted: time.Now(), busy: func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		last := seen
		seen = p.pace.work
		return p.attempt != nil || seen != last
	}}
	g.init(p.anchor, token, p.noGreeting)
	p.conn, p.greeting = g, g
	return g
}

// Write sends the greeting with the first bytes.
func (g *greeter) Write(p []byte) (n int, err error) {
	if !g.pending.Load() || len(p) == 0 {
		return g.Anchor.Write(p)
	}
	stop := g.socket.Write(func(fd uintptr) bool {
		n, err = g.greet(int(fd), p[:min(len(p), 16<<10)])
		return true
	})
	if stop != nil {
		return 0, stop
	}
	if err != nil || n == len(p) {
		return n, err
	}
	rest, err := g.Anchor.Write(p[n:])
	return n + rest, err
}

// greet sends the greeting, if it is still due, and some of p behind it. The socket's
// buffer is empty, so the greeting goes whole and in one segment, or not at all.
func (g *greeter) greet(fd int, p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.pending.Load() {
		return 0, nil
	}
	defer g.releaseFIN()
	why := error(errUsedLate)
	switch {
	case g.finHeld && len(p) > 0, len(p) == 0 && host.Poll(g.socket, 0) != 0:
		g.giveUp(nil) // the program's call is to meet the error
		return 0, nil
	case g.exposed.Load() && g.hasWritten():
		why = errWrittenRaw
	case time.Since(g.accepted) < claimLife:
		why = g.takeClaim()
	}
	if why != nil {
		g.giveUp(why)
		return 0, nil
	}
	secret := make([]byte, secretLen)
	rand.Read(secret)
	n, err := unix.SendmsgN(fd, append(greetingOf(secret, g.token), p...), nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	if err == nil {
		g.secret = secret
		g.pending.Store(false)
		return max(n-greetingLen, 0), nil
	}
	g.giveUp(nil)
	if errors.Is(err, unix.EAGAIN) {
		return 0, nil
	}
	return 0, os.NewSyscallError("write", err)
}

func (g *greeter) hasWritten() bool {
	at, err := host.TCPOffsets(g.socket, false)
	return err != nil || !at.Open || at.Written > 0
}

// greetNow answers a dialer that has asked.
func (g *greeter) greetNow() {
	_ = g.socket.Control(func(fd uintptr) { _, _ = g.greet(int(fd), nil) }) // the proof fails if this does
}

// forgo sees to it that no greeting goes from now on. The claim stays, for the dialer to
// withdraw.
func (g *greeter) forgo(why error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.giveUp(why)
	g.releaseFIN()
}

func (g *greeter) settle() error {
	g.exposed.Store(true)
	g.forgo(nil)
	return nil
}

// An acceptor that only receives may half-close before it has written a byte. No
// greeting can follow its FIN, and none may go unasked. So the FIN waits for finPause,
// and again while the dialer may be about to ask, up to finLimit.
const (
	finPause = 50 * time.Millisecond
	finLimit = 2 * time.Second
)

// CloseWrite holds the FIN back while a greeting may be asked for.
func (g *greeter) CloseWrite() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pending.Load() && host.Poll(g.socket, unix.POLLRDHUP) != 0 {
		g.giveUp(nil)
	}
	if !g.pending.Load() {
		g.finHeld = false
		return g.Anchor.CloseWrite()
	}
	if !g.finHeld {
		g.finHeld = true
		g.holdFIN(time.Now())
	}
	return nil
}

func (g *greeter) holdFIN(since time.Time) {
	time.AfterFunc(finPause, func() {
		if g.pending.Load() && time.Since(since) < finLimit && g.busy() {
			g.holdFIN(since)
		} else {
			g.forgo(errEndedUngreeted)
		}
	})
}

func (g *greeter) releaseFIN() {
	if g.finHeld {
		g.finHeld = false
		_ = g.Anchor.CloseWrite() // the program's call has returned
	}
}

// Close leaves an heir to the socket nothing of ours to send.
func (g *greeter) Close() error {
	g.forgo(nil)
	if g.dropClaim != nil && !g.exposed.Load() {
		g.dropClaim() // the dialer is about to see the end, and so waits for nothing
	}
	return g.Anchor.Close()
}

// SyscallConn is *net.TCPConn's.
func (g *greeter) SyscallConn() (syscall.RawConn, error) { return greeterRaw{g.socket, g}, nil }

type greeterRaw struct {
	syscall.RawConn
	g *greeter
}

func (r greeterRaw) Control(f func(fd uintptr)) error {
	r.g.exposed.Store(true)
	return r.RawConn.Control(f)
}

func (r greeterRaw) Write(f func(fd uintptr) bool) error {
	r.g.forgo(errWrittenRaw)
	return r.RawConn.Write(f)
}
