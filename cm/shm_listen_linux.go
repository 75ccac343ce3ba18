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

	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/shm"
	"github.com/sdpnet/sdpnet/sdp"
)

// shmServer turns the Unix sockets of dialers into trunks, and the connections
// in those into entries of a listener's queue.
type shmServer struct {
	cfg   *setup.Config
	queue Queue
	admit func(shm.Route) (shm.Acceptor, setup.Refusal)

	sharedPort bool

	ctx    context.Context // ends with the listener
	cancel context.CancelFunc

	// accepting keeps a dial from overtaking one that had returned before it began.
	accepting sync.Mutex

	mu     sync.Mutex
	trunks map[*shm.Listener]struct{} // nil once closed
}

func newSHMServer(cfg *setup.Config, q Queue) *shmServer {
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
	t, err := shm.Welcome(s.ctx, fd, cred.Uid, s.sharedPort, s.admit)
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

// open accepts l as a connection with the given addresses.
func (s *shmServer) open(l *shm.Link, hello []byte, local, remote netip.AddrPort) setup.Refusal {
	theirs, err := sdp.ParseHello(hello)
	if err == nil {
		err = s.queue.Admit()
	}
	if err != nil {
		refusal, _ := errors.AsType[setup.Refusal](err)
		s.cfg.Log.Debug("sdpnet: refused a shared-memory connection", "local", local, "error", err)
		return max(refusal, setup.RefusedVersion)
	}
	ours := sdp.NewHello(l, s.cfg)
	var buf [sdp.HelloLen]byte
	s.accepting.Lock()
	defer s.accepting.Unlock()
	if l.Accept(ours.AppendAck(buf[:0]), remote.Port()) != nil {
		s.queue.Withdraw()
		return setup.RefusedMalformed // nobody is listening
	}
	s.queue.Deliver(Conn{Stream: sdp.Open(l, ours, theirs, s.cfg), Local: local, Remote: remote})
	return 0
}

// shmListener is the shared-memory side of a listening TCP socket.
type shmListener struct {
	*shmServer
	addr   netip.AddrPort
	v6only bool
	netns  namespace
	ports  *portPool
	file   *os.File // the rendezvous socket
	done   chan struct{}
}

// ListenSHM serves the port of a listening TCP socket over shared memory. If
// the rendezvous name is taken, the error matches EADDRINUSE.
func ListenSHM(tcp syscall.RawConn, cfg *setup.Config, q Queue) (io.Closer, error) {
	l := &shmListener{shmServer: newSHMServer(cfg, q), done: make(chan struct{})}
	l.admit = l.admitRoute
	var err error
	if ctlErr := tcp.Control(func(fd uintptr) { err = l.bind(int(fd)) }); ctlErr != nil {
		err = ctlErr
	}
	if err != nil {
		l.cancel()
		return nil, explainSHM(context.Background(), err)
	}
	go l.run()
	return l, nil
}

func (l *shmListener) bind(tcp int) error {
	var st unix.Stat_t
	if err := unix.Fstat(tcp, &st); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	switch sa, _ := unix.Getsockname(tcp); sa := sa.(type) {
	case *unix.SockaddrInet4:
		l.addr = netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		l.addr = netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
		only, err := unix.GetsockoptInt(tcp, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
		l.v6only = err != nil || only != 0
	default:
		return os.NewSyscallError("getsockname", unix.EAFNOSUPPORT)
	}
	shared, err := unix.GetsockoptInt(tcp, unix.SOL_SOCKET, unix.SO_REUSEPORT)
	l.sharedPort = err != nil || shared != 0
	l.ports = newPortPool(l.addr.Port())

	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	if !sameNamespace(tcp, fd) {
		unix.Close(fd)
		return errForeignSocket
	}
	l.netns, _ = threadNamespace()
	name := rendezvousName(uint32(st.Ino))
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err != nil {
		unix.Close(fd)
		if errors.Is(err, unix.EADDRINUSE) {
			return &setup.Unavailable{
				Cause:  "another process holds the rendezvous name " + name,
				Remedy: "wait for it to close, or find it with ss -xlp",
				Err:    err,
			}
		}
		return os.NewSyscallError("bind", err)
	}
	l.file = os.NewFile(uintptr(fd), name)
	return nil
}

var errForeignSocket = &setup.Unavailable{
	Cause:  "the listening socket belongs to another network namespace",
	Remedy: "run the server in that namespace",
}

// sameNamespace reports whether two sockets are in one network namespace. A
// rendezvous in another would let in processes that TCP keeps out. Before Linux
// 5.14 there is no telling, and the answer is yes.
func sameNamespace(a, b int) bool {
	cookieA, errA := unix.GetsockoptUint64(a, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	cookieB, errB := unix.GetsockoptUint64(b, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return errA != nil || errB != nil || cookieA == cookieB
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
func (l *shmListener) admitRoute(r shm.Route) (shm.Acceptor, setup.Refusal) {
	bound, dst := l.addr.Addr(), r.Destination
	served := dst == bound
	if bound.IsUnspecified() {
		served = dst.Is4() == bound.Is4() || dst.Is4() && !l.v6only
	}
	if !served || r.Source.Is4() != dst.Is4() || !l.isLocal(dst) || !l.isLocal(r.Source) {
		return nil, setup.RefusedAddress
	}
	return &tcpAcceptor{l, r}, 0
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
}

func (a *tcpAcceptor) Open(l *shm.Link, hello []byte) setup.Refusal {
	port, ok := a.l.ports.take()
	if !ok {
		return setup.RefusedLimit
	}
	local := netip.AddrPortFrom(a.route.Destination, a.l.addr.Port())
	refusal := a.l.open(l, hello, local, netip.AddrPortFrom(a.route.Source, port))
	if refusal != 0 {
		a.Closed(port)
	}
	return refusal
}

func (a *tcpAcceptor) Closed(port uint16) { a.l.ports.give(port) }
