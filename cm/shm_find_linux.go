package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/poller"
	"github.com/sdpnet/sdpnet/internal/link/shm"
)

// trustFor is how long we go without asking the kernel again whether an address
// is still local. Whether the listener is still there, the trunk itself says.
const trustFor = time.Second

// destination is what a dial asks for.
type destination struct {
	netns  namespace
	source netip.Addr // zero for the kernel's choice
	remote netip.AddrPort
}

// trunkKey is whom a trunk leads to.
type trunkKey struct {
	destination
	inode uint32
}

type trunk struct {
	*shm.Dialer
	source     netip.Addr
	sharedPort bool
	alone      bool // it is in no table, and its dial must retire it
	abandoned  bool // err is about the dial that made it, not about the listener

	needsVisits atomic.Bool

	ready   chan struct{} // closed once the fields above, or err, are set
	err     error
	checked time.Time // under trunkTable.mu
}

// trunkTable is this process's trunks to listeners.
type trunkTable struct {
	mu     sync.Mutex
	all    map[trunkKey]*trunk
	recent map[destination]*trunk // of listeners that have their port to themselves
}

var trunks = trunkTable{all: map[trunkKey]*trunk{}, recent: map[destination]*trunk{}}

// find returns a trunk to the listener that a TCP connection would reach.
func (tt *trunkTable) find(ctx context.Context, source netip.Addr, remote netip.AddrPort, patience time.Duration) (*trunk, error) {
	if source.IsUnspecified() {
		source = netip.Addr{}
	}
	if poller.InBubble() {
		return connectAlone(ctx, source, remote, patience)
	}
	netns, known := threadNamespace()
	dest := destination{netns, source, remote}
	if known {
		tt.mu.Lock()
		t := tt.recent[dest]
		fresh := t != nil && time.Since(t.checked) < trustFor
		tt.mu.Unlock()
		if fresh && !t.Retired() {
			return t, nil
		}
	}

	source, owner, err := lookUp(source, remote)
	if err != nil {
		return nil, err
	}
	key := trunkKey{dest, owner.Inode}
	t, err := tt.share(ctx, key, source, owner, patience)
	if err != nil {
		return nil, err
	}
	tt.mu.Lock()
	defer tt.mu.Unlock()
	if known && !t.sharedPort && tt.all[key] == t {
		t.checked = time.Now()
		tt.recent[dest] = t
	}
	return t, nil
}

// connectAlone makes a trunk for one dial in a synctest bubble, whose goroutines,
// timers and channels must not meet those outside.
func connectAlone(ctx context.Context, source netip.Addr, remote netip.AddrPort, patience time.Duration) (*trunk, error) {
	source, owner, err := lookUp(source, remote)
	if err != nil {
		return nil, err
	}
	fd, err := meet(owner)
	if err != nil {
		return nil, err
	}
	made, _, err := shm.Connect(ctx, fd, shm.Route{Source: source, Destination: remote.Addr()}, patience)
	return &trunk{Dialer: made, source: source, alone: true}, err
}

// share returns the trunk of key, which it makes unless another dial has begun to.
// If that dial runs out of time or is cancelled, this one goes on in its place.
func (tt *trunkTable) share(ctx context.Context, key trunkKey, source netip.Addr, owner host.Socket, patience time.Duration) (*trunk, error) {
	for until := time.Now().Add(patience); ; {
		tt.mu.Lock()
		t := tt.all[key]
		if t == nil || t.Dialer != nil && t.Retired() {
			t = &trunk{source: source, ready: make(chan struct{})}
			tt.all[key] = t
			tt.mu.Unlock()
			tt.connect(ctx, t, key, owner, patience)
			return t, t.err
		}
		tt.mu.Unlock()
		if err := t.await(ctx, patience); err != nil {
			return nil, err
		}
		if !t.abandoned {
			return t, t.err
		}
		if patience > 0 {
			if patience = time.Until(until); patience <= 0 {
				return nil, unix.ETIMEDOUT
			}
		}
	}
}

// await waits for another dial to finish making t.
func (t *trunk) await(ctx context.Context, patience time.Duration) error {
	var timeout <-chan time.Time
	if patience > 0 {
		timeout = time.After(patience)
	}
	select {
	case <-t.ready:
		return nil
	case <-timeout:
		return unix.ETIMEDOUT
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (tt *trunkTable) connect(ctx context.Context, t *trunk, key trunkKey, owner host.Socket, patience time.Duration) {
	defer close(t.ready)
	var made *shm.Dialer
	fd, err := meet(owner)
	if err == nil {
		made, t.sharedPort, err = shm.Connect(ctx, fd, shm.Route{Source: t.source, Destination: key.remote.Addr()}, patience)
	}
	t.abandoned = err != nil && (ctx.Err() != nil || patience > 0 && errors.Is(err, unix.ETIMEDOUT))
	tt.mu.Lock()
	t.Dialer, t.err = made, err
	tt.mu.Unlock()
	forget := func() {
		tt.mu.Lock()
		defer tt.mu.Unlock()
		if tt.all[key] == t {
			delete(tt.all, key)
		}
		if tt.recent[key.destination] == t {
			delete(tt.recent, key.destination)
		}
	}
	if err != nil {
		forget()
	} else {
		made.OnEnd(forget)
	}
}

// lookUp asks the kernel which source address and which listener a TCP
// connection to remote would have.
func lookUp(source netip.Addr, remote netip.AddrPort) (netip.Addr, host.Socket, error) {
	r, err := host.Here.RouteTo(remote.Addr())
	if _, unroutable := err.(unix.Errno); unroutable { //nolint:errorlint // only the kernel's answer is bare
		return source, host.Socket{}, &config.Unavailable{Cause: "there is no route to the address", Err: err}
	}
	switch {
	case err != nil:
		return source, host.Socket{}, err
	case !r.Local:
		return source, host.Socket{}, shm.ErrNotLocal
	case !source.IsValid() && r.Source.IsValid():
		source = r.Source
	case !source.IsValid():
		source = remote.Addr()
	case source.Is4() != remote.Addr().Is4() || !isLocal(source):
		return source, host.Socket{}, &config.Unavailable{Cause: "LocalAddr cannot reach the address", Err: unix.EADDRNOTAVAIL}
	}
	owner, err := host.Here.FindListener(source, remote)
	if errors.Is(err, unix.ENOENT) {
		err = errNoListener
	}
	return source, owner, err
}

// errNoListener is not ECONNREFUSED, which only a TCP connect can establish.
var errNoListener = &config.Unavailable{
	Cause:  "the kernel reports no listener on the port",
	Remedy: "check that the server runs, that no NAT rule leads elsewhere, and that the kernel has tcp_diag",
	Err:    config.ErrNoListener,
}

func isLocal(a netip.Addr) bool {
	if a.IsLoopback() {
		return true
	}
	r, err := host.Here.RouteTo(a)
	return err == nil && r.Local
}

// meet connects to the listener's rendezvous socket, and checks that it belongs
// to the user who owns the TCP socket.
func meet(owner host.Socket) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	switch err = unix.Connect(fd, &unix.SockaddrUnix{Name: shm.RendezvousName(owner.Inode)}); {
	case err == nil:
		err = checkOwner(fd, owner.UID)
	case errors.Is(err, unix.ECONNREFUSED):
		err = shm.ErrPlainListener
	case errors.Is(err, unix.EAGAIN):
		err = config.RefusedBacklog
	default:
		err = os.NewSyscallError("connect", err)
	}
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func checkOwner(fd int, owner uint32) error {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	switch {
	case err != nil:
		return os.NewSyscallError("getsockopt", err)
	case cred.Uid != owner:
		return &config.Unavailable{
			Cause:  fmt.Sprintf("no proof of the listener: user %d holds the rendezvous name, but user %d owns the TCP port", cred.Uid, owner),
			Remedy: `dial "tcp", or have the server make its socket as the user that it runs as`,
			Err:    unix.EACCES,
		}
	}
	if one, err := host.NamesOneUser(owner); one || err != nil {
		return err
	}
	return &config.Unavailable{
		Cause:  "no proof of the listener: its user is not mapped in this user namespace",
		Remedy: "map the server's user into the namespace",
		Err:    unix.EACCES,
	}
}
