package anchor

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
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

	pending atomic.Bool // it may yet go; cleared under mu
	exposed atomic.Bool // the program has had the descriptor

	mu     sync.Mutex // never held while waiting
	secret []byte     // set if it went
}

func (g *greeting) init(a stream.Anchor, token []byte) {
	g.Anchor, g.socket, g.token = a, socketOf(a), token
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

// greeter is the acceptor's anchor.
type greeter struct {
	greeting

	// takeClaim reports whether the dialer still expects a greeting, and if so binds it
	// to that. It is called once.
	takeClaim func() bool

	// busy reports whether the dialer may be about to ask.
	busy func() bool

	finHeld bool // under mu
}

var (
	errWithdrawn      = &config.Unavailable{Cause: "the client handed its socket on before the server's first byte"}
	errEndedUngreeted = &config.Unavailable{
		Cause:  "the server half-closed before it had written a byte or the connection was in use",
		Remedy: "half-close later",
	}
)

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
	if !g.takeClaim() {
		g.giveUp(errWithdrawn)
		return 0, nil
	}
	if g.finHeld && len(p) > 0 || g.exposed.Load() && g.hasWritten() || len(p) == 0 && host.Poll(g.socket, 0) != 0 {
		g.giveUp(nil)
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

// forgo sees to it that no greeting goes from now on, and reports whether none has.
func (g *greeter) forgo(why error) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pending.Load() {
		g.giveUp(why)
		g.takeClaim() // so that it is not left behind
		g.releaseFIN()
	}
	return g.secret == nil
}

func (g *greeter) settle() error {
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
		g.takeClaim()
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
	r.g.forgo(nil)
	return r.RawConn.Write(f)
}

// greeted is the dialer's anchor.
type greeted struct {
	greeting

	// withdraw takes the dialer's claim back. It returns nil if no greeting will come,
	// and errGreetingSent if one is on its way.
	withdraw func() error

	// dropClaim, unless it is nil, clears away a claim that no longer matters.
	dropClaim func()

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
)

var (
	errGreetingSent = errors.New("the server has sent its greeting")
	errNoGreeting   = &config.Unavailable{Cause: "the process that accepted the connection does not offer a link"}
	errUnsettled    = errors.New("the server's first bytes may carry a greeting that must not reach another reader; read one byte first, or dial with only the TCP transport")
)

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

// await is take, with a wait that no deadline of the program's ends.
func (g *greeted) await(limit time.Duration) (over bool) {
	for start := time.Now(); ; {
		late := time.Since(start) >= limit
		closed := g.socket.Control(func(fd uintptr) {
			if over = g.take(fd); !over && !late {
				_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 1) // a Read may be quicker
			}
		})
		if over || late || closed != nil {
			return over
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
	return g.Anchor.Write(p)
}

func (g *greeted) ask(r *request) bool {
	for start := time.Now(); g.unsent() > 0; time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > drainWait {
			return false
		}
	}
	g.asked.Store(true)
	if !r.send() {
		return false
	}
	if !g.await(greetingWait) {
		_ = g.settle() // if it fails, the pairing goes on waiting for the greeting
	}
	return true
}

func (g *greeted) unsent() (n int) {
	_ = g.socket.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQNSD) })
	return int(int32(n))
}

// settle takes the greeting, or sees to it that none comes.
func (g *greeted) settle() error {
	if g.await(0) {
		return nil
	}
	switch err := g.withdraw(); {
	case err == nil:
		// Whoever can write a directory can put back a claim that the acceptor has taken.
		g.await(0)
		g.mu.Lock()
		defer g.mu.Unlock()
		g.giveUp(nil)
	case errors.Is(err, errGreetingSent) && g.await(greetingWait), g.await(0):
	default:
		return errUnsettled
	}
	return nil
}

// CloseRead settles first. Once both directions are shut down, a greeting would draw a
// reset from our kernel.
func (g *greeted) CloseRead() error {
	_ = g.settle() // if it fails, a greeting comes only with bytes that draw one anyway
	return g.Anchor.CloseRead()
}

// Close settles first, if the socket may have an heir or a greeting may come alone.
func (g *greeted) Close() error {
	switch {
	case !g.pending.Load():
	case g.exposed.Load() || g.asked.Load():
		_ = g.settle() // there is nobody to tell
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

func (r greetedRaw) Control(f func(fd uintptr)) error {
	r.g.exposed.Store(true)
	return r.RawConn.Control(func(fd uintptr) {
		r.g.take(fd)
		f(fd)
	})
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
			return r.g.settle() == nil && f(fd)
		}
		defer unix.Close(empty[0])
		defer unix.Close(empty[1])
		return f(uintptr(empty[0]))
	})
}
