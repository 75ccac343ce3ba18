package cm

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/link/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// shmServer turns the Unix sockets of dialers into trunks, and the connections
// in those into entries of a listener's queue.
type shmServer struct {
	cfg   *config.Config
	queue Queue
	admit func(user uint32, r shm.Route) (shm.Acceptor, config.Refusal)

	sharedPort bool

	ctx    context.Context // ends with the listener
	cancel context.CancelFunc

	// accepting keeps a dial from overtaking one that had returned before it began.
	accepting sync.Mutex

	mu     sync.Mutex
	trunks map[*shm.Listener]struct{} // nil once closed
}

func newSHMServer(cfg *config.Config, q Queue) *shmServer {
	s := &shmServer{cfg: cfg, queue: q, trunks: map[*shm.Listener]struct{}{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// welcome runs the handshake on fd, and owns it.
func (s *shmServer) welcome(fd int) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		unix.Close(fd)
		return
	}
	t, err := shm.Welcome(s.ctx, fd, cred.Uid, s.sharedPort, func(r shm.Route) (shm.Acceptor, config.Refusal) {
		return s.admit(cred.Uid, r)
	})
	if err != nil {
		s.cfg.Log.Debug("sdpnet: shared-memory handshake failed", "pid", cred.Pid, "uid", cred.Uid, "error", err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trunks == nil {
		t.Retire()
		return
	}
	s.trunks[t] = struct{}{}
	t.OnEnd(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.trunks, t)
	})
}

// close stops new connections. Each trunk stays until its last one closes.
func (s *shmServer) close() {
	s.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range s.trunks {
		t.Retire()
	}
	s.trunks = nil
}

// open accepts l as a connection with the given addresses, unless vet objects.
func (s *shmServer) open(l *shm.Link, hello []byte, local, remote netip.AddrPort, vet func(sdp.Hello) error) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err == nil && vet != nil {
		err = vet(theirs)
	}
	if err == nil {
		err = s.queue.Admit()
	}
	if err != nil {
		refusal, _ := errors.AsType[config.Refusal](err)
		s.cfg.Log.Debug("sdpnet: refused a shared-memory connection", "local", local, "error", err)
		return max(refusal, config.RefusedVersion)
	}
	ours := sdp.NewHello(l, s.cfg)
	var buf [sdp.HelloLen]byte
	s.accepting.Lock()
	defer s.accepting.Unlock()
	if l.Accept(ours.AppendAck(buf[:0]), remote.Port()) != nil {
		s.queue.Withdraw()
		return config.RefusedMalformed // nobody is listening
	}
	s.queue.Deliver(Conn{Stream: sdp.Open(l, ours, theirs, s.cfg), Local: local, Remote: remote})
	return 0
}

// shmListener is the shared-memory side of a listening TCP socket.
type shmListener struct {
	*shmServer
	bound host.Bound
	netns namespace
	ports *portPool
	file  *os.File // the rendezvous socket
	done  chan struct{}
}

// ListenSHM serves the port of a listening TCP socket over shared memory. If
// the rendezvous name is taken, the error matches EADDRINUSE.
func ListenSHM(tcp syscall.RawConn, cfg *config.Config, q Queue) (io.Closer, error) {
	l := &shmListener{shmServer: newSHMServer(cfg, q), done: make(chan struct{})}
	l.admit = l.admitRoute
	if err := l.bind(tcp); err != nil {
		l.cancel()
		return nil, shm.Explain(err)
	}
	go l.run()
	return l, nil
}

func (l *shmListener) bind(tcp syscall.RawConn) (err error) {
	if l.bound, err = host.BoundOf(tcp); err != nil {
		return err
	}
	l.sharedPort, l.ports = l.bound.Shared, newPortPool(l.bound.Addr.Port())
	l.netns, _ = threadNamespace()
	name := shm.RendezvousName(l.bound.Inode)
	switch fd, err := host.NamespaceOf(tcp).TakeName(unix.SOCK_STREAM, name); {
	case errors.Is(err, host.ErrOtherNamespace):
		return errForeignSocket // a rendezvous here would let in processes that TCP keeps out
	case errors.Is(err, unix.EADDRINUSE):
		return &config.Unavailable{
			Cause:  "another process holds the rendezvous name " + name,
			Remedy: "wait for it to close, or find it with ss -xlp",
			Err:    unix.EADDRINUSE,
		}
	case err != nil:
		return err
	default:
		l.file = os.NewFile(uintptr(fd), name)
		return nil
	}
}

var errForeignSocket = &config.Unavailable{
	Cause:  "the listening socket belongs to another network namespace",
	Remedy: "run the server in that namespace",
}

func (l *shmListener) run() {
	defer close(l.done)
	raw, _ := l.file.SyscallConn() // fails only for a nil file
	for pause := time.Duration(0); ; {
		var fd int
		var err error
		if raw.Read(func(sock uintptr) bool {
			fd, _, err = unix.Accept4(int(sock), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(err, unix.EAGAIN)
		}) != nil {
			return
		}
		if err == nil {
			pause = 0
			go l.welcome(fd)
			continue
		}
		// Out of descriptors, most likely. The dialer waits or goes on to TCP.
		pause = min(max(2*pause, time.Millisecond), 100*time.Millisecond)
		select {
		case <-time.After(pause):
		case <-l.ctx.Done():
			return
		}
	}
}

func (l *shmListener) Close() error {
	err := l.file.Close()
	l.close()
	<-l.done
	return err
}

// admitRoute accepts only addresses that a local TCP client could have had.
func (l *shmListener) admitRoute(user uint32, r shm.Route) (shm.Acceptor, config.Refusal) {
	dst := r.Destination
	if !l.bound.Serves(dst) || r.Source.Is4() != dst.Is4() || !l.isLocal(dst) || !l.isLocal(r.Source) || l.cfg.ExcludedPeer(r.Source) != nil {
		return nil, config.RefusedAddress
	}
	a := &tcpAcceptor{l: l, route: r}
	if l.cfg.Fallback && !l.cfg.DirectFromAnyUser && !host.IsOwnerOrRoot(user) {
		a.vet = func(h sdp.Hello) error { return a.checkVisit(user, h.Port) }
	}
	return a, 0
}

// isLocal reports whether a is an address of the listener's namespace. If the
// listener was made on a thread in another one, we cannot ask about its routes.
func (l *shmListener) isLocal(a netip.Addr) bool {
	if a.IsLoopback() {
		return true
	}
	here, _ := threadNamespace()
	return here == l.netns && !a.IsUnspecified() && isLocal(a)
}

// tcpAcceptor gives the connections of one trunk their TCP addresses.
type tcpAcceptor struct {
	l     *shmListener
	route shm.Route
	vet   func(sdp.Hello) error // nil if the dialer need not visit
}

func (a *tcpAcceptor) local() netip.AddrPort {
	return netip.AddrPortFrom(a.route.Destination, a.l.bound.Addr.Port())
}

func (a *tcpAcceptor) checkVisit(user uint32, port uint16) error {
	from := netip.AddrPortFrom(a.route.Source, port)
	if here, _ := threadNamespace(); port == 0 || here != a.l.netns || !hasVisited(user, from, a.local()) {
		return config.RefusedUnvisited
	}
	if q, ok := a.l.queue.(interface{ Visited(netip.AddrPort) }); ok {
		q.Visited(from)
	}
	return nil
}

func (a *tcpAcceptor) Open(l *shm.Link, hello []byte) config.Refusal {
	port, ok := a.l.ports.take()
	if !ok {
		return config.RefusedLimit
	}
	refusal := a.l.open(l, hello, a.local(), netip.AddrPortFrom(a.route.Source, port), a.vet)
	if refusal != 0 {
		a.Closed(port)
	}
	return refusal
}

func (a *tcpAcceptor) Closed(port uint16) { a.l.ports.give(port) }
