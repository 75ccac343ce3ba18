package anchor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// shmAcceptor is the acceptor's way to shared memory. It waits.
type shmAcceptor struct{ shmEnds }

func (a *shmAcceptor) Meet(ctx context.Context) (m Meeting, err error) {
	peer, err := a.peer()
	if err != nil {
		return m, err
	}
	if peer.Inode == 0 {
		return m, fmt.Errorf("the peer has closed: %w", ErrNever)
	}
	fd, err := a.ns.TakeName(unix.SOCK_STREAM, anchorName(peer.Cookie))
	if err != nil {
		return m, explainSHM(err)
	}
	if host.DescriptorsScarce(fd) {
		unix.Close(fd)
		return m, errFewDescriptors
	}
	file, cred, release, err := awaitDialer(ctx, fd, peer)
	if err != nil {
		return m, err
	}
	defer release()
	return offerLink(ctx, file, cred.Uid, nil, a.cfg)
}

// awaitDialer closes the listening socket fd, and returns its first connection from
// the user who has peer.
func awaitDialer(ctx context.Context, fd int, peer host.Socket) (file *os.File, cred *unix.Ucred, release func(), err error) {
	waiting, cancel := context.WithTimeout(ctx, waitFor)
	defer cancel()
	name, closeName := adopt(waiting, fd)
	defer closeName()
	raw, _ := name.SyscallConn() // fails only for a nil file
	for why := ErrNobodyCame; ; {
		if raw.Read(func(name uintptr) bool {
			fd, _, err = unix.Accept4(int(name), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(err, unix.EAGAIN)
		}) != nil {
			return nil, nil, nil, why
		}
		if err != nil {
			return nil, nil, nil, shm.Explain(os.NewSyscallError("accept", err))
		}
		file, release = adopt(ctx, fd)
		if cred, why = credentials(file, peer); why == nil {
			return file, cred, release, nil
		}
		release()
	}
}

var processName = sync.OnceValue(func() (name [16]byte) {
	rand.Read(name[:])
	return name
})

// ticket is an offer that no dialer has taken up yet.
type ticket struct {
	user uint32
	cfg  *config.Config
	met  chan Meeting // gets one from whoever takes the ticket, with no link if that failed
}

var tickets = struct {
	sync.Mutex
	open map[[16]byte]*ticket
}{open: map[[16]byte]*ticket{}}

func takeTicket(key [16]byte, user uint32) *ticket {
	tickets.Lock()
	defer tickets.Unlock()
	t := tickets.open[key]
	if t == nil || t.user != user {
		return nil
	}
	delete(tickets.open, key)
	return t
}

var errNotTakenUp = errors.New("the peer did not take up the offer of shared memory")

// offerLink makes an offer to a dialer who is user, and waits for its link. If file
// becomes a trunk, all of that trunk's links have the binding.
func offerLink(ctx context.Context, file *os.File, user uint32, binding []byte, cfg *config.Config) (m Meeting, err error) {
	var key [16]byte
	rand.Read(key[:])
	t := &ticket{user, cfg, make(chan Meeting, 1)}
	tickets.Lock()
	tickets.open[key] = t
	tickets.Unlock()

	// A dialer that has a trunk closes the socket when it has tried that.
	name, answer := processName(), []byte{0}
	if _, err = file.Write(slices.Concat([]byte(offerMagic), name[:], key[:])); err == nil {
		_, err = file.Read(answer)
	}
	why := errNotTakenUp
	if err == nil && answer[0] == wantTrunk {
		if err := welcome(ctx, file, user, binding); err != nil {
			why = shm.Explain(err)
		} else {
			ctx, cancel := context.WithTimeout(ctx, max(waitFor, cfg.HandshakeTimeout))
			defer cancel()
			select {
			case m = <-t.met:
				t = nil
			case <-ctx.Done():
			}
		}
	}
	if t != nil && takeTicket(key, user) == nil {
		m = <-t.met
	}
	if m.Link == nil {
		return m, why
	}
	return m, nil
}

// idleTrunk is how long a trunk outlasts its last link, whatever its dialer does.
const idleTrunk = 100 * time.Millisecond

// ticketTaker is the shm.Acceptor of one trunk.
type ticketTaker struct {
	user    uint32
	binding []byte

	mu    sync.Mutex
	links int
	trunk *shm.Listener
	idle  *time.Timer
}

func welcome(ctx context.Context, file *os.File, user uint32, binding []byte) error {
	if err := reserveTrunk(); err != nil {
		return err
	}
	fd, err := host.Duplicate(file)
	if err != nil {
		releaseTrunk()
		return err
	}
	file.Close()
	a := &ticketTaker{user: user, binding: binding}
	trunk, err := shm.Welcome(ctx, fd, user, false, func(shm.Route) (shm.Acceptor, config.Refusal) { return a, 0 })
	if err != nil {
		releaseTrunk()
		return err
	}
	trunk.OnEnd(releaseTrunk)
	time.AfterFunc(waitFor, a.retireIfIdle) // its dialer may never open a link
	a.mu.Lock()
	defer a.mu.Unlock()
	a.trunk = trunk
	return nil
}

func (a *ticketTaker) Open(l *shm.Link, hello []byte) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err != nil {
		return config.RefusedMalformed
	}
	t := takeTicket(theirs.Nonce, a.user)
	if t == nil {
		return config.RefusedAddress
	}
	m := Meeting{Ours: sdp.NewHello(l, t.cfg), Theirs: theirs, Binding: a.binding}
	defer func() { t.met <- m }()
	if l.Accept(m.Ours.AppendAck(nil), 0) != nil {
		return config.RefusedMalformed // nobody is listening
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.links++
	m.Link = l
	return 0
}

func (a *ticketTaker) Closed(uint16) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch a.links--; {
	case a.links > 0:
	case a.idle == nil:
		a.idle = time.AfterFunc(idleTrunk, a.retireIfIdle)
	default:
		a.idle.Reset(idleTrunk)
	}
}

func (a *ticketTaker) retireIfIdle() {
	a.mu.Lock()
	trunk, idle := a.trunk, a.links == 0
	a.mu.Unlock()
	if idle && trunk != nil {
		trunk.Retire()
	}
}
