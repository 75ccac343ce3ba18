package cm

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync"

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
	queue *Queue
	admit func(user uint32, r shm.Route) (shm.Acceptor, config.Refusal)

	sharedPort bool
	guests     guests

	ctx    context.Context // ends with the listener
	cancel context.CancelFunc

	// accepting keeps a dial from overtaking one that had returned before it began.
	accepting sync.Mutex
}

func newSHMServer(cfg *config.Config, q *Queue) *shmServer {
	s := &shmServer{cfg: cfg, queue: q}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// welcome starts the handshake on c, and owns it.
func (s *shmServer) welcome(c *host.UnixConn) {
	g, err := s.guests.admit(c)
	if err != nil {
		return
	}
	go func() {
		if err := g.welcome(s.ctx, s.sharedPort, s.admit); err != nil {
			s.cfg.Log.Debug("sdpnet: shared-memory handshake failed", "uid", g.user, "error", err)
		}
	}()
}

// close stops new connections. Each trunk stays until its last one closes.
func (s *shmServer) close() {
	s.cancel()
	s.guests.close()
}

// open accepts l as a connection with the given addresses, unless vet objects.
func (s *shmServer) open(l *shm.Link, hello []byte, local, remote netip.AddrPort, vet func(sdp.Hello) error) config.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err == nil && vet != nil {
		err = vet(theirs)
	}
	if err == nil {
		err = s.queue.admit()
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
		s.queue.withdraw()
		return config.RefusedMalformed // nobody is listening
	}
	s.queue.deliver(Conn{Stream: sdp.Open(l, ours, theirs, s.cfg), Local: local, Remote: remote})
	return 0
}

// shmListener is the shared-memory side of a listening TCP socket.
type shmListener struct {
	*shmServer
	bound host.Bound
	netns namespace
	ports *portPool
	name  *host.UnixListener
}

// listenSHM serves the port of a listening TCP socket over shared memory. If the
// rendezvous name is taken, the error matches EADDRINUSE.
func listenSHM(ns host.Namespace, bound host.Bound, cfg *config.Config, q *Queue) (io.Closer, error) {
	name, err := ns.ListenUnix(shm.RendezvousName(bound.Inode))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, &config.Unavailable{
			Cause:  "another process holds the rendezvous name " + shm.RendezvousName(bound.Inode),
			Remedy: "wait for it to close, or find it with ss -xlp",
			Err:    unix.EADDRINUSE,
		}
	} else if err != nil {
		return nil, err
	}
	l := &shmListener{shmServer: newSHMServer(cfg, q), bound: bound, ports: newPortPool(bound.Addr.Port()), name: name}
	l.admit, l.sharedPort = l.admitRoute, bound.Shared
	l.netns, _ = threadNamespace()
	go l.run()
	return l, nil
}

func (l *shmListener) run() {
	for {
		c, err := l.name.Accept(l.ctx)
		if err != nil {
			return
		}
		l.welcome(c)
	}
}

func (l *shmListener) Close() error {
	err := l.name.Close()
	l.close()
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
	return here == l.netns && !a.IsUnspecified() && isLocal(host.Here, a)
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
	a.l.queue.noteVisit(from)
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
