package cm

import (
	"bytes"
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// greeted is the dialer's anchor.
type greeted struct {
	greeting

	// withdraw takes the dialer's claim back. It returns nil if no greeting will come,
	// and errGreetingSent if one is on its way.
	withdraw func() error

	// hasten gives the greeting a chance to come, ahead of a withdrawal.
	hasten   func()
	hastened atomic.Bool

	request atomic.Pointer[request] // for the next Write to make
	asked   atomic.Bool
}

// A request asks the acceptor for a greeting.
type request struct {
	send func() bool
	sent chan bool
}

const (
	// A Write waits drainWait for the socket to empty before it asks for a greeting,
	// and anyone waits greetingWait for one that is on its way.
	drainWait    = 20 * time.Millisecond
	greetingWait = 500 * time.Millisecond

	// A call that gives out the descriptor waits settleWait for an answer or for the greeting.
	settleWait = 5 * time.Second
)

var (
	errGreetingSent = errors.New("the server has sent its greeting")
	errNoGreeting   = &config.Unavailable{Cause: "the process that accepted the connection does not offer a link"}
	errUnsettled    = errors.New("the server is stopped, gone or out of reach, and its first bytes may carry a greeting that only this connection can take off; read one byte first, or dial again")
)

// expectGreeting puts a greeted round the dialer's connection. isPlain is called if the
// server's first bytes are no greeting.
func (p *pairing) expectGreeting(token []byte, isPlain func()) *greeted {
	g := new(greeted)
	g.init(p.anchor, token, func(why error) {
		p.noGreeting(why)
		if errors.Is(why, errNoGreeting) {
			isPlain()
		}
	})
	p.conn, p.greeting = g, g
	return g
}

// take removes the greeting if it has arrived, and reports whether the socket's next
// bytes are the program's. It leaves a socket's error in place.
func (g *greeted) take(fd uintptr) bool {
	if !g.pending.Load() {
		return true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.pending.Load() {
		return true
	}
	if host.Poll(g.socket, unix.POLLIN) == 0 && !hasInput(fd, 1) {
		return false
	}
	first := make([]byte, greetingLen)
	if hasInput(fd, greetingLen) {
		_, _, _ = unix.Recvfrom(int(fd), first, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	}
	switch secret := first[:secretLen]; {
	case bytes.Equal(first, greetingOf(secret, g.token)):
		_, _, _ = unix.Recvfrom(int(fd), first, unix.MSG_DONTWAIT)
		g.secret = secret
		g.pending.Store(false)
		return true
	case hasInput(fd, 1):
		g.giveUp(errNoGreeting)
	default:
		g.giveUp(errEndedUngreeted)
	}
	if g.dropClaim != nil {
		g.dropClaim()
	}
	return true
}

func hasInput(fd uintptr, n int) bool {
	have, err := unix.IoctlGetInt(int(fd), unix.SIOCINQ)
	return err == nil && int(int32(have)) >= n
}

// await is take, with a wait that no deadline of the program's ends. Close does end it.
func (g *greeted) await(limit time.Duration) (over bool) {
	for start := time.Now(); ; {
		late := time.Since(start) >= limit
		closed := g.socket.Control(func(fd uintptr) {
			if over = g.take(fd); !over && !late {
				_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 1) // a Read may be quicker
			}
		})
		if over || late || closed != nil {
			return over || closed != nil
		}
	}
}

// Read strips the greeting.
func (g *greeted) Read(p []byte) (int, error) {
	if g.pending.Load() && len(p) > 0 {
		if err := g.socket.Read(g.take); err != nil {
			return 0, err
		}
	}
	return g.Anchor.Read(p)
}

// Write makes a request that is waiting. It asks only when all earlier bytes have left,
// and takes the greeting before it returns, so that the program cannot exit in between.
func (g *greeted) Write(p []byte) (int, error) {
	if g.request.Load() != nil {
		if r := g.request.Swap(nil); r != nil {
			r.sent <- g.ask(r)
		}
	}
	if g.pending.Load() {
		g.await(0) // a stranger on an unproven link may have asked for it
	}
	return g.Anchor.Write(p)
}

func (g *greeted) ask(r *request) bool {
	for start := time.Now(); g.unsent() > 0; time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > drainWait {
			return false
		}
	}
	g.asked.Store(true)
	if !g.pending.Load() && g.knownSecret() == nil || !r.send() {
		return false
	}
	if !g.await(greetingWait) {
		_ = g.settleWithin(0) // if it fails, the pairing goes on waiting for the greeting
	}
	return true
}

func (g *greeted) unsent() (n int) {
	_ = g.socket.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQNSD) })
	return int(int32(n))
}

// settle takes the greeting, or sees to it that none comes.
func (g *greeted) settle() error { return g.settleWithin(settleWait) }

// settleWithin makes one try even with no time.
func (g *greeted) settleWithin(limit time.Duration) error {
	end := time.Now().Add(limit)
	for pause := time.Duration(0); !g.await(pause); pause = min(2*pause+drainWait, greetingWait) {
		switch err := g.withdraw(); {
		case g.await(0): // whoever can write a directory can put back a claim that the acceptor has taken
		case err == nil:
			g.mu.Lock()
			g.giveUp(errWithdrawn)
			g.mu.Unlock()
		case errors.Is(err, errGreetingSent) && g.await(greetingWait):
		case time.Now().After(end):
			return errUnsettled
		}
	}
	return nil
}

// CloseRead settles first. Once both directions are shut down, a greeting would draw a
// reset from our kernel.
func (g *greeted) CloseRead() error {
	_ = g.settleWithin(0) // if it fails, a greeting comes only with bytes that draw one anyway
	return g.Anchor.CloseRead()
}

// Close settles first, if the socket may have an heir or a greeting may come alone.
func (g *greeted) Close() error {
	switch {
	case !g.pending.Load() || g.await(0):
	case g.exposed.Load() || g.asked.Load():
		if g.settleWithin(0) != nil {
			_, _ = g.CloseWrite(), g.Anchor.CloseRead() // so a greeting draws a reset, heir or not
		}
	case g.dropClaim != nil:
		g.dropClaim()
	}
	return g.Anchor.Close()
}

// SyscallConn is *net.TCPConn's.
func (g *greeted) SyscallConn() (syscall.RawConn, error) { return greetedRaw{g.socket, g}, nil }

type greetedRaw struct {
	syscall.RawConn
	g *greeted
}

// Control settles first, since f may read the socket or hand it on.
func (r greetedRaw) Control(f func(fd uintptr)) error {
	g := r.g
	if !g.await(0) && !g.hastened.Swap(true) {
		g.hasten()
	}
	if err := g.settle(); err != nil {
		return err
	}
	return r.RawConn.Control(f)
}

func (r greetedRaw) Write(f func(fd uintptr) bool) error {
	r.g.exposed.Store(true)
	return r.RawConn.Write(f)
}

// Read shows f an empty socket until something has arrived, since a greeting could
// arrive while f runs.
func (r greetedRaw) Read(f func(fd uintptr) bool) error {
	return r.RawConn.Read(func(fd uintptr) bool {
		if r.g.take(fd) {
			return f(fd)
		}
		empty, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return r.g.settleWithin(0) == nil && f(fd)
		}
		defer unix.Close(empty[0])
		defer unix.Close(empty[1])
		return f(uintptr(empty[0]))
	})
}
